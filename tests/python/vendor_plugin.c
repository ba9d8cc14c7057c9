/* The plugin at INNER as a third party's device, acme. It takes only its own kind of stream. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "moe_router/plugin.h"

static const moer_plugin* inner;
static moer_plugin table;

/* That of the last route call. */
void* last_stream;

static void describe(const moer_backend* backend, moer_backend_info* info) {
  inner->describe(backend, info);
  info->flags &= ~MOER_INFO_HOST_MEMORY;
}

static moer_status route(const moer_backend* backend, const moer_route_args* args,
                         moer_error* error) {
  if (args->stream == NULL || args->stream->kind != MOER_STREAM_VENDOR) return MOER_UNSUPPORTED;
  last_stream = args->stream->handle;
  return inner->route(backend, args, error);
}

static moer_status allocate(const moer_backend* backend, uint64_t size, void** memory,
                            moer_error* error) {
  return posix_memalign(memory, 256, size + 1) == 0 ? MOER_OK : MOER_OUT_OF_MEMORY;
}

static void deallocate(const moer_backend* backend, void* memory) { free(memory); }

static moer_status copy(const moer_backend* backend, void* to, const void* from, uint64_t size,
                        moer_copy_direction direction, const moer_stream* stream,
                        moer_error* error) {
  if (size != 0) memcpy(to, from, size);
  return MOER_OK;
}

static moer_status synchronize(const moer_backend* backend, const moer_stream* stream,
                               moer_error* error) {
  return MOER_OK;
}

const moer_plugin* moer_get_plugin(void) {
  inner = ((moer_get_plugin_fn)dlsym(dlopen(INNER, RTLD_NOW), MOER_PLUGIN_SYMBOL))();
  table = *inner;
  table.name = table.device = "acme";
  table.describe = describe;
  table.route = route;
  table.allocate = allocate;
  table.deallocate = deallocate;
  table.copy = copy;
  table.synchronize = synchronize;
  return &table;
}
