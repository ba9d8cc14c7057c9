// What the timings come to. scripts/gpu-check ends with this line and this exit code.
#pragma once

#include <string>
#include <vector>

namespace moe_router::test {

struct Outcome {
  int exit_code;
  std::string line;
};

inline Outcome outcome_of(const std::string& gpu, const std::vector<std::string>& missed) {
  if (gpu.find("H100") == std::string::npos && gpu.find("H200") == std::string::npos) {
    return {0, "the speed targets are for an H100 or H200, and were not judged on " + gpu};
  }
  if (missed.empty()) return {0, "every speed target was met on " + gpu};
  std::string line = "MISSED on " + gpu + ": " + missed.front();
  for (size_t i = 1; i < missed.size(); ++i) line += "; " + missed[i];
  return {3, line};
}

}  // namespace moe_router::test
