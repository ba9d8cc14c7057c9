// CONFIG and the options that change it, which every subcommand takes.
#pragma once

#include "command.hpp"
#include "moe_router/router.hpp"

namespace moe_router::cli {

struct ConfigOptions {
  std::string path;
  std::vector<std::string> more_paths;
  std::string device;
  std::string backend;
  std::vector<std::string> settings;  // KEY=VALUE
  int64_t layer = -1;

  // With `needs_routing`, CONFIG is required and --layer is offered. `own` come after CONFIG.
  Options options(bool needs_routing, const Options& own);

  // CONFIG, each --with, each --set, and then --device, --backend and --layer.
  [[nodiscard]] Config load() const;
};

}  // namespace moe_router::cli
