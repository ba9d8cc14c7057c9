/* cpu_generic with the one fault that FAULT names, for what the template does not serve. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "moe_router/plugin.h"

static const moer_plugin* real;

static int has(const char* fault) { return strcmp(fault, FAULT) == 0; }

static void flip_lowest_bit(const moer_tensor* tensor) { *(unsigned char*)tensor->data ^= 1; }

static moer_status probe(moer_probe_args* args, moer_error* error) {
  const moer_status status = real->probe(args, error);
  if (has("hides_setting")) args->serves_settings &= ~MOER_SETTING_SPARSEMIXER;
  return status;
}

static int is_past_a_grid(const moer_tensor* tensor) { return tensor->shape[0] > 65535; }

static moer_status route(const moer_backend* backend, const moer_route_args* args,
                         moer_error* error) {
  static const moer_route_args* volatile current;
  if (has("takes_vendors_streams") && args->stream != NULL &&
      args->stream->kind < MOER_STREAM_VENDOR) {
    snprintf(error->message, error->capacity, "not a vendor's stream");
    return MOER_INVALID_ARGUMENT;
  }
  if (has("short_route") && is_past_a_grid(args->ids)) return MOER_OK;
  if (!has("unshareable")) return real->route(backend, args, error);
  current = args;
  usleep(500);
  return real->route(backend, current, error);
}

static moer_status logits(const moer_backend* backend, const moer_logits_args* args,
                          moer_error* error) {
  const moer_status status = real->logits(backend, args, error);
  if (status == MOER_OK && has("inexact_gate")) flip_lowest_bit(args->logits_out);
  return status;
}

static moer_status plan(const moer_backend* backend, const moer_plan_args* args,
                        moer_error* error) {
  moer_plan_args own = *args;
  if (args->struct_size != sizeof own) return real->plan(backend, args, error);
  if (has("plan_ignores_map")) own.expert_map = NULL;
  return real->plan(backend, &own, error);
}

static moer_status permute(const moer_backend* backend, const moer_permute_args* args,
                           moer_error* error) {
  const moer_status status = real->permute(backend, args, error);
  if (status == MOER_OK && has("inexact_permute")) flip_lowest_bit(args->rows);
  return status;
}

static moer_status combine(const moer_backend* backend, const moer_combine_args* args,
                           moer_error* error) {
  if (has("short_combine") && is_past_a_grid(args->output)) return MOER_OK;
  const moer_status status = real->combine(backend, args, error);
  if (status == MOER_OK && has("inexact_combine")) flip_lowest_bit(args->output);
  return status;
}

const moer_plugin* moer_get_plugin(void) {
  static moer_plugin table;
  const moer_get_plugin_fn get = dlsym(dlopen(REAL_PLUGIN, RTLD_NOW), MOER_PLUGIN_SYMBOL);
  real = get();
  table = *real;
  if (has("takes_any_stream") || has("takes_vendors_streams")) table.device = "acme";
  table.probe = probe;
  table.route = route;
  table.logits = logits;
  table.plan = plan;
  table.permute = permute;
  table.combine = combine;
  return &table;
}
