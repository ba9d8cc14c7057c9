// The ways to get from hidden states to logits that the gate benchmark times.
#pragma once

#include <map>

#include "driver/timing.hpp"
#include "moe_router/types.h"

namespace moe_router::bench {

struct Job {
  int experts;
  int hidden_size;
  moer_dtype dtype;  // of the weight and the hidden states
  int tokens;
  int threads;
  int weights;  // calls take this many copies of the weight in turn
};

// By name. Each has been checked against float64. Those that this CPU can't run are left out.
std::map<std::string, conformance::Contender> contenders_for(const Job& job);

}  // namespace moe_router::bench
