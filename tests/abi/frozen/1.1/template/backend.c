/* A whole backend in plain C: the table that the host calls. docs/backends.md is the guide. */
#include <fenv.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "moe_router/plugin.h"
#include "route.h"

/* The optional tensors that route_row handles. */
#define SERVES (MOER_USE_EXPERT_SCALE | MOER_USE_FORCED_IDS | MOER_USE_TOKEN_TABLE)

/* Threads share it, so nothing in it changes after create. */
struct moer_backend {
  moer_routing routing;
};

static moer_status fail(moer_error* error, moer_status status, const char* reason,
                        const char* detail) {
  if (error != NULL && error->message != NULL) {
    snprintf(error->message, error->capacity, "%s%s", reason, detail);
  }
  return status;
}

/* Copies a struct of any release into `size` bytes. Fields that it lacks become zero.
 * Returns 0 if it sets a field that this build does not know. */
static int adopt(void* copy, uint64_t size, const void* given) {
  const uint64_t given_size = *(const uint64_t*)given;
  memset(copy, 0, size);
  memcpy(copy, given, given_size < size ? given_size : size);
  for (uint64_t i = size; i < given_size; ++i) {
    if (((const unsigned char*)given)[i] != 0) return 0;
  }
  return 1;
}

static moer_status too_new(moer_error* error, const char* name) {
  return fail(error, MOER_UNSUPPORTED, name, " sets a field of a later release");
}

/* A device backend looks for its driver and device here, and says MOER_UNAVAILABLE without. */
static moer_status check_device(const moer_device_args* given, moer_error* error) {
  moer_device_args device;
  if (!adopt(&device, sizeof device, given)) return too_new(error, "moer_device_args");
  if ((device.flags & MOER_DEVICE_EXACT_GATE) != 0) {
    return fail(error, MOER_UNSUPPORTED, "does not serve exact_gate: true", "");
  }
  if (device.num_options == 0) return MOER_OK;
  return fail(error, MOER_INVALID_ARGUMENT,
              "this backend takes no options, but got backend_options.", device.option_keys[0]);
}

static moer_status probe(moer_probe_args* args, moer_error* error) {
  moer_probe_args known;
  if (!adopt(&known, sizeof known, args)) return too_new(error, "moer_probe_args");
  args->serves = SERVES;
  /* Add the bit of each later setting that route_row honours. ABI 1.0's host has no such field. */
  if (args->struct_size > offsetof(moer_probe_args, serves_settings)) {
    args->serves_settings = MOER_SETTINGS_1_0;
  }
  return check_device(known.device, error);
}

static moer_status create(moer_create_args* args, moer_error* error) {
  moer_create_args known;
  moer_routing routing;
  if (!adopt(&known, sizeof known, args)) return too_new(error, "moer_create_args");
  /* Only the fields that route_row honours, so that later headers make it accept no more. */
  memset(&routing, 0, sizeof routing);
  if (!adopt(&routing, offsetof(moer_routing, bias_target), known.routing)) {
    return too_new(error, "moer_routing");
  }
  const moer_status status = check_device(known.device, error);
  if (status != MOER_OK) return status;

  /* Whatever route could not do is refused now. */
  if ((known.uses & ~SERVES) != 0) {
    return fail(error, MOER_UNSUPPORTED, "uses names a tensor that probe does not declare", "");
  }
  if (routing.scoring_func > MOER_SCORING_NONE || routing.group_score > MOER_GROUP_SCORE_TOP2_SUM ||
      routing.renormalize_epsilon == 0) {
    return too_new(error, "moer_routing");
  }
  if (routing.num_fused_shared_experts != 0) {
    return fail(error, MOER_UNSUPPORTED, "num_fused_shared_experts is above 0, wanted 0", "");
  }

  args->backend = malloc(sizeof(moer_backend));
  if (args->backend == NULL) return fail(error, MOER_OUT_OF_MEMORY, "out of memory", "");
  args->backend->routing = routing;
  return MOER_OK;
}

static void destroy(moer_backend* backend) { free(backend); }

static void describe(const moer_backend* backend, moer_backend_info* info) {
  (void)backend;
  info->isa = "scalar";
  info->device_name = NULL;
  info->flags = MOER_INFO_HOST_MEMORY;
}

static moer_status workspace(const moer_backend* backend, moer_workspace_args* args,
                             moer_error* error) {
  moer_workspace_args known;
  if (!adopt(&known, sizeof known, args)) return too_new(error, "moer_workspace_args");
  args->size = workspace_size(&backend->routing);
  args->alignment = sizeof(float);
  return MOER_OK;
}

static moer_status route(const moer_backend* backend, const moer_route_args* given,
                         moer_error* error) {
  moer_route_args args;
  /* As in create: only the fields that route_row was written for. */
  memset(&args, 0, sizeof args);
  if (!adopt(&args, offsetof(moer_route_args, gate_weight), given)) {
    return too_new(error, "moer_route_args");
  }
  /* Engines often run with subnormals flushed to zero. */
  fenv_t callers_mode;
  fegetenv(&callers_mode);
  fesetenv(FE_DFL_ENV);
  for (int64_t row = 0; row < args.logits->shape[0]; ++row)
    route_row(&backend->routing, &args, row);
  fesetenv(&callers_mode);
  return MOER_OK;
}

const moer_plugin* moer_get_plugin(void) {
  static const moer_plugin table = {
      .struct_size = sizeof(moer_plugin),
      .abi_major = MOER_ABI_MAJOR,
      .abi_minor = MOER_ABI_MINOR,
      .name = BACKEND_NAME,
      .device = "cpu",
      .probe = probe,
      .create = create,
      .destroy = destroy,
      .describe = describe,
      .workspace = workspace,
      .route = route,
  };
  return &table;
}
