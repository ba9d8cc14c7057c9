#include "random_input.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "moe_router/kit/floats.hpp"
#include "text/text.hpp"

namespace moe_router::cli {
namespace {

template <class Draw>
Tensor drawn(moer_dtype dtype, const checkpoint::Shape& shape, Draw draw) {
  Tensor tensor = checkpoint::zeros(dtype, shape);
  for (size_t at = 0; at < tensor.bytes.size(); at += sizeof(draw())) {
    const auto value = draw();
    std::memcpy(&tensor.bytes[at], &value, sizeof(value));
  }
  return tensor;
}

Tensor normal(std::mt19937_64& engine, moer_dtype dtype, const checkpoint::Shape& shape,
              float deviation) {
  std::normal_distribution<float> next(0, deviation);
  if (dtype == MOER_F32) return drawn(dtype, shape, [&] { return next(engine); });
  if (dtype == MOER_F16) return drawn(dtype, shape, [&] { return kit::to_f16(next(engine)); });
  return drawn(dtype, shape, [&] { return kit::to_bf16(next(engine)); });
}

}  // namespace

Options RandomInput::options() {
  return {integer("--hidden", "H", "Make hidden states of this width and a gate, not logits",
                  hidden, 1, MOER_MAX_HIDDEN_SIZE),
          {"--dtype", "TYPE", "The type of the made input: bf16 (the default), f16 or f32",
           [this](const std::string& value) {
             check_choice("--dtype", value, {"bf16", "f16", "f32"});
             dtype = value;
           }},
          integer("--seed", "N", "The seed of the made input (default 0)", seed, 0,
                  std::numeric_limits<int64_t>::max())};
}

void RandomInput::fill(Tensors& inputs, const moer_routing& routing, int64_t tokens) const {
  std::mt19937_64 engine(std::max<int64_t>(seed, 0));
  const moer_dtype type = dtype == "f32" ? MOER_F32 : dtype == "f16" ? MOER_F16 : MOER_BF16;
  const int64_t experts = routing.num_experts;
  if (routing.use_correction_bias != 0 && !inputs.contains("correction_bias")) {
    inputs["correction_bias"] = normal(engine, MOER_F32, {experts}, 0.05F);
  }
  if (hidden != 0 && !inputs.contains("gate_weight")) {
    inputs["gate_weight"] =
        normal(engine, type, {experts, hidden}, 1 / std::sqrt(static_cast<float>(hidden)));
  }
  if (const auto gate = inputs.find("gate_weight"); gate != inputs.end()) {
    const int64_t width = hidden != 0 ? hidden : gate->second.shape.at(1);
    inputs["hidden_states"] = normal(engine, type, {tokens, width}, 1);
  } else {
    inputs["logits"] = normal(engine, type, {tokens, experts}, 1);
  }
  if (const auto table = inputs.find("token_to_experts"); table != inputs.end()) {
    std::uniform_int_distribution<int64_t> next(
        0, std::max<int64_t>(table->second.shape.at(0) - 1, 0));
    inputs["token_ids"] = drawn(MOER_I64, {tokens}, [&] { return next(engine); });
  }
}

std::string describe_rows(const Tensors& inputs) {
  const char* table = inputs.contains("token_to_experts") ? ", with a token table" : "";
  for (const auto& [name, tensor] : inputs) {
    const std::string type = lower_case(checkpoint::dtype_name(tensor.dtype));
    if (name == "logits") return type + " logits" + table;
    if (name == "hidden_states" && tensor.shape.size() == 2) {
      return fmt::format("{} hidden states of width {}, through the gate{}", type, tensor.shape[1],
                         table);
    }
  }
  return "";
}

}  // namespace moe_router::cli
