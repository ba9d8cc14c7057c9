// The numbers in a case. A fast backend rules experts out with approximate scores and shortened
// keys, so these put many keys at every small distance from the cut.
#pragma once

#include "cases/case.hpp"
#include "cases/random.hpp"

namespace moe_router::conformance {

// Each fills tensors that already have their shapes.
void fill_bias(Random& random, Case& test);
// After fill_bias. It may rewrite the bias to suit the logits.
void fill_logits(Random& random, Case& test);
void fill_expert_scale(Random& random, Tensor& scale);
// With exact_gate, any numbers. Otherwise, and without a logits output, they are such that every
// order of summing gives the same logits.
void fill_gate(Random& random, Case& test);
// Two tensors whose products are summed in a fixed order: usual numbers, or ones that cancel, tie
// in rounding, underflow or are no numbers at all.
void fill_factors(Random& random, Tensor& left, Tensor& right);

}  // namespace moe_router::conformance
