#include "random_input.hpp"

#include <limits>

#include "cases/typical.hpp"
#include "layer_input.hpp"

namespace moe_router::cli {

Options RandomInput::options() {
  return {integer("--hidden", "H", "Make hidden states of this width and a gate, not logits",
                  hidden, 1, MOER_MAX_HIDDEN_SIZE),
          type_option("--dtype", "The type of the made input: bf16 (the default), f16 or f32",
                      dtype, {MOER_BF16, MOER_F16, MOER_F32}),
          integer("--seed", "N", "The seed of the made input (default 0)", seed, 0,
                  std::numeric_limits<int64_t>::max())};
}

Case RandomInput::make(const Config& config, int64_t tokens) const {
  const moer_routing routing = config.routing();
  Case call = case_of(routing, layer_tensors_for_random(config, hidden));
  call.seed = seed;
  conformance::add_typical_inputs(call, {.tokens = tokens, .dtype = dtype, .hidden_size = hidden});
  return call;
}

}  // namespace moe_router::cli
