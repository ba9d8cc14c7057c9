/* The plugin at INNER with the table of ABI 1.0, so that it reads no gate in place. */
#include <dlfcn.h>
#include <stddef.h>

#include "moe_router/plugin.h"

static const moer_plugin* inner;
static moer_plugin table;

static moer_status probe(moer_probe_args* args, moer_error* error) {
  const moer_status status = inner->probe(args, error);
  args->serves &= (MOER_USE_I64_IDS << 1) - 1;
  args->serves_settings = 0;
  return status;
}

const moer_plugin* moer_get_plugin(void) {
  inner = ((moer_get_plugin_fn)dlsym(dlopen(INNER, RTLD_NOW), MOER_PLUGIN_SYMBOL))();
  table = *inner;
  table.struct_size = offsetof(moer_plugin, logits);
  table.abi_minor = 0;
  table.name = "older";
  table.probe = probe;
  return &table;
}
