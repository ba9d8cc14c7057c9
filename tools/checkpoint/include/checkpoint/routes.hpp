// The load on each router's experts, from the files that Python's Routes.save writes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace moe_router::checkpoint {

struct RouterLoad {
  std::vector<int64_t> counts;  // by expert, up to the highest that was picked
  int64_t tokens = 0;           // those with a route
  int64_t num_experts = 0;      // 0 unless a file states it
};

struct Load {
  std::map<std::string, RouterLoad> routers;
  bool may_hold_padding = false;  // version 1 did not mark it

  // Adds a file's routes, without padding or the tokens that an engine did not capture. It reads
  // them a block at a time. A file that holds anything else throws an Error that names it.
  void add(const std::filesystem::path& path);
};

}  // namespace moe_router::checkpoint
