// The two parts of gpu_check. `brief` does less of the same.
#pragma once

#include "gpu/checks.hpp"
#include "stream.hpp"

namespace moe_router::test {

inline const moer_routing kDeepSeekV3 = settings(256, 8, MOER_SCORING_SIGMOID, 8);
inline const moer_routing kMiniMaxM2 = settings(256, 8, MOER_SCORING_SIGMOID);
inline const moer_routing kQwen3 = settings(128, 8, MOER_SCORING_SOFTMAX);

// Returns the number of failures.
int run_checks(const Subject& cuda, const Stream& stream, bool brief);

// Returns the targets that were missed.
std::vector<std::string> run_benchmarks(const Subject& cuda, const Stream& stream, bool brief);

}  // namespace moe_router::test
