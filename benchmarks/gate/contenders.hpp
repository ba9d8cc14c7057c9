// The ways to get from hidden states to routes that the gate benchmark times.
#pragma once

#include <map>

#include "driver/timing.hpp"
#include "moe_router/router.hpp"

namespace moe_router::bench {

using conformance::Contender;
using conformance::repeating;

struct Job {
  std::filesystem::path config;
  int64_t hidden_size;
  moer_dtype dtype;  // of the weight and the hidden states that our backends get
  int64_t tokens;
  int threads;
  int weights;  // calls take this many copies of the weight in turn
};

// Each has been checked against float64. Those that this CPU can't run are left out.
struct Contenders {
  std::map<std::string, Contender> by_name;
  std::map<std::string, std::string> kernels;  // the instruction set, or oneDNN's kernel
};

Contenders contenders_for(const Job& job);

}  // namespace moe_router::bench
