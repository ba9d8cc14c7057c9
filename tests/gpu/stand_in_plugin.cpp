// The stand-in as a backend, so that the command and the conformance suite can run the GPU kernel.
// backend_options.width is 16 or 32.
#include <vector>

#include "gpu/select/selector.hpp"
#include "gpu/stand_in.hpp"
#include "moe_router/kit/backend.hpp"

namespace moe_router::test {
namespace {

// Few, so that most calls take several jobs.
constexpr int64_t kRowsPerJob = 50;

int width_of(const kit::Device& device) {
  device.allow_only({"width"});
  const std::string width(device.option("width").value_or("32"));
  if (width == "16" || width == "32") return std::stoi(width);
  throw Error(MOER_INVALID_ARGUMENT, "backend_options.width is " + width + ", wanted 16 or 32");
}

std::vector<float> numbers_of(const moer_tensor* tensor) {
  std::vector<float> numbers;
  for (int64_t row = 0; tensor != nullptr && row < tensor->shape[0]; ++row) {
    for (int64_t column = 0; column < (tensor->rank == 2 ? tensor->shape[1] : 1); ++column) {
      numbers.push_back(kit::view_of(tensor).number(row, column));
    }
  }
  return numbers;
}

class Backend {
 public:
  static constexpr const char* kName = "stand_in";
  static constexpr const char* kDevice = "cpu";
  static constexpr kit::Served kServes = simt::kSelectServes | kit::Served{MOER_USE_HIDDEN_STATES};

  struct Gate {
    std::vector<float> weight, bias;
  };

  static moer_uses probe(const kit::Device& device, bool /*automatic*/) {
    width_of(device);
    return kServes.uses;
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : width_(width_of(device)),
        routing_(routing),
        selector_(width_ == 16 ? simt::Selector(std::type_identity<StandInQueue<16>>{}, routing)
                               : simt::Selector(std::type_identity<StandInQueue<32>>{}, routing)) {}

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), width_ == 16 ? "warp16" : "warp32", nullptr,
            MOER_INFO_HOST_MEMORY};
  }

  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& args) const {
    if (args.gate == nullptr) return {};
    return {sizeof(float) * kRowsPerJob * routing_.num_experts, alignof(float)};
  }

  void route(const moer_route_args& args) const {
    const auto on = [&](const auto& queue) {
      selector_.route(queue, args, kRowsPerJob, [&](simt::SelectJob& job) {
        project(*kit::gate_of<Gate>(args.gate), args, job);
      });
    };
    width_ == 16 ? on(StandInQueue<16>{}) : on(StandInQueue<32>{});
  }

  [[nodiscard]] static std::unique_ptr<Gate> prepare_gate(const moer_gate_args& args) {
    return std::make_unique<Gate>(Gate{numbers_of(args.gate_weight), numbers_of(args.gate_bias)});
  }
  static void refresh_gate(Gate& gate, const moer_gate_args& args) { gate = *prepare_gate(args); }

 private:
  void project(const Gate& gate, const moer_route_args& args, simt::SelectJob& job) const {
    const kit::View hidden = kit::view_of(args.hidden_states);
    const int64_t size = args.hidden_states->shape[1];
    job.batch.logits = {args.workspace, routing_.num_experts, MOER_F32};
    job.gate_bias = gate.bias.empty() ? nullptr : gate.bias.data();
    for (int64_t row = 0; row < job.rows; ++row) {
      for (int expert = 0; expert < routing_.num_experts; ++expert) {
        float sum = 0;
        for (int64_t h = 0; h < size; ++h) {
          sum += hidden.number(job.first_row + row, h) * gate.weight[expert * size + h];
        }
        job.batch.logits.row<float>(row)[expert] = sum;
      }
    }
  }

  int width_;
  moer_routing routing_;
  simt::Selector selector_;
};

}  // namespace
}  // namespace moe_router::test

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::test::Backend>();
}
