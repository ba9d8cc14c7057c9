/* A plugin that does no routing: it writes kMark to the first id. CMake gives it a NAME, a DEVICE
 * and one quirk. Its only option is `flavour`. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "moe_router/plugin.h"

enum { kMark = 77, kWorkspace = 64 };

#ifdef ABORT_AT_LOAD
__attribute__((constructor)) static void loaded(void) { abort(); }
#endif

void absent_function(void);

static moer_status refuse(moer_error* error, moer_status status, const char* text) {
  if (error != NULL) snprintf(error->message, error->capacity, "%s", text);
  return status;
}

static moer_status probe(moer_probe_args* args, moer_error* error) {
  for (int64_t i = 0; i < args->device->num_options; ++i) {
    if (strcmp(args->device->option_keys[i], "flavour") != 0) {
      return refuse(error, MOER_INVALID_ARGUMENT, "the only option is flavour");
    }
  }
  if (args->device->device_index > 1) return refuse(error, MOER_UNAVAILABLE, "it has two devices");
  /* The host must drop the gate, which has no slots, and the bit of a later release. */
  args->serves = MOER_USE_PADDING_MASK | MOER_USE_HIDDEN_STATES | UINT64_C(1) << 60;
#ifdef CANNOT_RUN
  return refuse(error, MOER_UNAVAILABLE, "this CPU has no \x1b[1mwarp drive");
#else
  return MOER_OK;
#endif
}

static moer_status create(moer_create_args* args, moer_error* error) {
  if (args->routing->top_k > 8) return refuse(error, MOER_UNSUPPORTED, "top_k is above 8");
  args->backend = malloc(1);
  return MOER_OK;
}

static void destroy(moer_backend* backend) { free(backend); }

static void describe(const moer_backend* backend, moer_backend_info* info) {
  (void)backend;
  info->isa = "fake";
#ifndef DEVICE_MEMORY
  info->flags = MOER_INFO_HOST_MEMORY;
#endif
}

static moer_status workspace(const moer_backend* backend, moer_workspace_args* args,
                             moer_error* error) {
  (void)backend, (void)error;
  args->size = args->alignment = kWorkspace;
  return MOER_OK;
}

static moer_status route(const moer_backend* backend, const moer_route_args* args,
                         moer_error* error) {
  (void)backend;
#ifdef UNDEFINED_SYMBOL
  absent_function();
#endif
  if (args->stream != NULL && args->stream->kind != MOER_STREAM_VENDOR) {
    return refuse(error, MOER_DEVICE_ERROR, "that stream is not mine");
  }
  *(int32_t*)args->ids->data = kMark;
  return MOER_OK;
}

static struct {
  moer_plugin known;
  unsigned char later[64];
} table = {.known = {.struct_size = sizeof(moer_plugin),
                     .abi_major = MOER_ABI_MAJOR,
                     .name = NAME,
                     .device = DEVICE,
                     .probe = probe,
                     .create = create,
                     .destroy = destroy,
                     .describe = describe,
                     .workspace = workspace,
                     .route = route}};

#ifdef NO_ENTRY
#define moer_get_plugin another_name
#endif

const moer_plugin* moer_get_plugin(void) {
#if defined(OTHER_ABI)
  table.known.abi_major = MOER_ABI_MAJOR + 1;
#elif defined(NO_TABLE)
  return NULL;
#elif defined(NO_ROUTE)
  table.known.route = NULL;
#elif defined(TINY_TABLE)
  table.known.struct_size = offsetof(moer_plugin, route);
#elif defined(SHORT_TABLE) || defined(LONG_TABLE)
  /* What lies past the slots that both sides know would crash a host that called it. */
#ifdef SHORT_TABLE
  const size_t known = table.known.struct_size = offsetof(moer_plugin, prepare_gate);
#else
  const size_t known = sizeof(moer_plugin);
  table.known.struct_size = sizeof table;
  table.known.abi_minor = MOER_ABI_MINOR + 5;
#endif
  memset((char*)&table + known, 0xA5, sizeof table - known);
#endif
  return &table.known;
}
