#include "cpu_amx/backend.hpp"

const moer_plugin* moer_get_plugin() {
  using namespace moe_router;
  return kit::plugin_table<cpu_amx::Backend<cpu_amx::inspect_machine>>();
}
