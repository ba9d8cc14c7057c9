// `experts` in plain f32 on the kit's view, with all the rounding that the contract allows. The
// option `fault` adds one that others' kernels have shipped. Routes are the reference's.
#include <cmath>

#include "moe_router/kit/backend.hpp"
#include "moe_router/kit/batch.hpp"
#include "reference/route.hpp"

namespace {

using namespace moe_router;
using conformance::Tensor;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

class Backend {
 public:
  static constexpr const char* kName = "plain_experts";
  static constexpr const char* kDevice = "cpu";
  static constexpr kit::Served kServes{MOER_USE_EXPERTS};

  static moer_uses probe(const kit::Device& /*device*/, bool /*automatic*/) { return kServes.uses; }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : routing_(routing), fault_(device.option("fault").value_or("")) {
    device.allow_only({"fault"});
  }

  [[nodiscard]] static moer_backend_info describe() noexcept {
    return {sizeof(moer_backend_info), "scalar", nullptr,
            MOER_INFO_HOST_MEMORY | MOER_INFO_BATCH_INVARIANT_EXPERTS};
  }
  [[nodiscard]] static kit::WorkspaceNeed workspace(const moer_workspace_args& /*args*/) {
    return {};
  }

  void route(const moer_route_args& args) const {
    conformance::Case test{.routing = routing_};
    for (const auto& row : kit::kRouteTensors) {
      const moer_tensor* given = args.*row.member;
      if (given == nullptr) continue;
      Tensor& copy = (row.is_written() ? test.out : test.in)[row] =
          Tensor::matrix(given->dtype, given->shape[0], given->rank == 2 ? given->shape[1] : 1);
      copy.rank = given->rank;
      for (int64_t i = 0; i < copy.rows; ++i)
        copy.set_row(i, {bytes_of(*given, i), copy.row_bytes(i).size()});
    }
    const conformance::Outputs right = conformance::reference(test);
    for (int64_t i = 0; i < test.tokens(); ++i) {
      std::ranges::copy(right["ids"].row_bytes(i), bytes_of(*args.ids, i));
      std::ranges::copy(right["weights"].row_bytes(i), bytes_of(*args.weights, i));
    }
  }

  [[nodiscard]] static kit::WorkspaceNeed experts_workspace(const moer_experts_args& args) {
    const kit::ExpertsBatch batch = kit::batch_of(args);
    return {(2 * batch.hidden_size + batch.intermediate_size) * sizeof(float), sizeof(float)};
  }

  void experts(const moer_experts_args& args) const {
    kit::ExpertsBatch batch = kit::batch_of(args);
    if (has("halves_for_interleaved") && batch.up_proj.weight.output_stride == 2)
      batch.up_proj.weight.output_stride = 1;
    if (has("multiplier_of_the_gate") && batch.gate_proj)
      batch.up_proj.multiplier = batch.gate_proj.multiplier;
    if (has("map_ignored")) batch.map_size = -1;
    if (has("weights_always_last")) batch.weights_on_input = false;
    if (has("clamp_before_silu") && batch.activation.kind == MOER_ACTIVATION_SILU_CLAMP)
      batch.activation.kind = MOER_ACTIVATION_CLAMP_SILU;
    if (has("one_gelu") && batch.activation.kind == MOER_ACTIVATION_GELU)
      batch.activation.kind = MOER_ACTIVATION_GELU_TANH;
    auto* sums = static_cast<float*>(args.workspace);
    const float kept = has("stale_workspace") ? 0 * sums[0] : 0;
    const bool backwards = has("order_follows_batch") && batch.tokens > 1;
    for (int64_t token = 0; token < batch.tokens; ++token) {
      std::fill_n(sums, batch.hidden_size, kept);
      for (int64_t slot = 0; slot < batch.width; ++slot) {
        add_slot(batch, token, backwards ? batch.width - 1 - slot : slot, sums);
      }
      for (int64_t i = 0; i < batch.hidden_size; ++i) batch.output.set_number(token, i, sums[i]);
    }
  }

 private:
  [[nodiscard]] bool has(std::string_view fault) const { return fault == fault_; }

  static unsigned char* bytes_of(const moer_tensor& tensor, int64_t row) {
    return static_cast<unsigned char*>(kit::view_of(&tensor).vector_at(row).data);
  }

  static float rounded(float value, moer_dtype dtype) {
    if (dtype == MOER_F32) return value;
    uint16_t bits = 0;
    const kit::View half{&bits, 1, dtype};
    half.set_number(0, 0, value);
    return half.number(0);
  }

  [[nodiscard]] float dot(const kit::Projection& matrix, int32_t expert, int64_t output,
                          const float* inputs, moer_dtype dtype) const {
    const bool unsigned_scales = has("unsigned_scales");
    float sum = 0;
    for (int64_t input = 0; input < matrix.inputs; ++input) {
      const float scale = matrix.scale(expert, output, input);
      const float entry = matrix.value(expert, output, input) *
                          (unsigned_scales ? std::abs(scale) : scale) *
                          matrix.multiplier_of(expert);
      sum += rounded(entry, dtype) * inputs[input];
    }
    return sum;
  }

  static float activate(const kit::Activation& with, float g, float u) {
    const float capped = std::min(g, with.limit);
    const float clamped = std::clamp(u, -with.limit, with.limit);
    switch (with.kind) {
      case MOER_ACTIVATION_SILU: return g * sigmoid(g) * u;
      case MOER_ACTIVATION_GELU: return g * (1 + std::erf(g * 0.70710678F)) / 2 * u;
      case MOER_ACTIVATION_GELU_TANH:
        return g * sigmoid(1.5957691F * (g + 0.044715F * g * g * g)) * u;
      case MOER_ACTIVATION_RELU2: return g > 0 ? g * g * u : 0;
      case MOER_ACTIVATION_CLAMP_SILU: return capped * sigmoid(capped) * clamped;
      case MOER_ACTIVATION_SILU_CLAMP: return std::min(g * sigmoid(g), with.limit) * clamped;
      case MOER_ACTIVATION_SWIGLU_OAI: return capped * sigmoid(with.alpha * capped) * (clamped + 1);
      default:
        if (with.up_limit != 0) u = with.up_limit * std::tanh(u / with.up_limit);
        return with.limit * std::tanh(g / with.limit) * sigmoid(g) * u;
    }
  }

  void add_slot(const kit::ExpertsBatch& batch, int64_t token, int64_t slot, float* sums) const {
    const int32_t expert = batch.expert_of(token, slot);
    const float weight = batch.weights.number(token, slot);
    if (expert == kit::kNoExpert) {
      if (has("empty_slots_times_zero")) sums[0] += 0 * weight;
      return;
    }
    float* input = sums + batch.hidden_size;
    float* inner = input + batch.hidden_size;
    const moer_dtype dtype = batch.output.dtype;
    const auto project = [&](const kit::Projection& matrix, int64_t output) {
      return dot(matrix, expert, output, input, dtype) + matrix.bias_of(expert, output);
    };
    for (int64_t i = 0; i < batch.hidden_size; ++i) {
      input[i] = batch.hidden_states.number(token, i) * (batch.weights_on_input ? weight : 1);
    }
    for (int64_t i = 0; i < batch.intermediate_size; ++i) {
      const float up = project(batch.up_proj, i);
      inner[i] =
          rounded(batch.gate_proj ? activate(batch.activation, project(batch.gate_proj, i), up)
                                  : activate(batch.activation, up, 1),
                  has("always_bf16") ? MOER_BF16 : dtype);
    }
    const float factor = batch.weights_on_input ? 1 : weight;
    const float bias_factor = has("bias_unweighted") ? 1 : factor;
    for (int64_t i = 0; i < batch.hidden_size; ++i) {
      sums[i] += factor * dot(batch.down_proj, expert, i, inner, dtype) +
                 bias_factor * batch.down_proj.bias_of(expert, i);
    }
  }

  moer_routing routing_;
  std::string fault_;
};

}  // namespace

const moer_plugin* moer_get_plugin() { return kit::plugin_table<Backend>(); }
