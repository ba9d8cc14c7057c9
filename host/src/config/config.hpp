// What the rest of the host needs of a moer_config.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "moe_router/kit/served.hpp"
#include "moe_router/router.h"
#include "text/text.hpp"

namespace moe_router {

struct ResolvedConfig {
  moer_routing routing{};      // checked, with every default filled in
  std::string device = "cpu";  // without its index
  bool device_stated = false;
  int64_t device_index = -1;
  std::vector<std::string> backends;               // names or absolute paths; none means `auto`
  std::vector<std::filesystem::path> plugin_dirs;  // absolute
  std::optional<int> threads;
  std::map<std::string, std::string> backend_options;  // booleans as true or false
  std::optional<moer_uses> uses;
  std::optional<bool> exact_gate;
  std::optional<float> gate_scale;  // multiplies the gate's output; none is 1
  // Only the engines' adapters read these.
  std::optional<bool> always_route;
  std::optional<bool> replace_experts;
};

// Reads the model, if there is one, and checks the settings against each other. Throws Error.
// Without `need_routing` it leaves `routing` zeroed and the model unread.
ResolvedConfig resolve(const moer_config& config, bool need_routing = true);

// A copy for the C API's caller, who frees it with moer_text_destroy.
char* hand_out(std::string_view text);

}  // namespace moe_router
