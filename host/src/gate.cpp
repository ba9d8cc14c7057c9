// The C API: preparing and refreshing gates.
#include "checks/call.hpp"
#include "handles.hpp"
#include "moe_router/kit/structs.hpp"
#include "regions.hpp"

using namespace moe_router;

namespace {

// The caller's arguments in this release's sizes, checked. To refresh, they must be like `old`'s.
class GateArgs {
 public:
  GateArgs(const Backend& backend, const moer_gate_args* given, const moer_gate* old)
      : args_(kit::adopt(required(given, "args"), "moer_gate_args")),
        weight_(kit::adopt(required(args_.gate_weight, "gate_weight"), "gate_weight")) {
    checks::Sizes sizes(backend.routing());
    if (old != nullptr) sizes.fix(kit::Dim::kHidden, old->hidden_size);
    sizes.check("gate_weight", weight_, kit::kFloat, kit::Dim::kLogits, kit::Dim::kHidden);
    region_of("gate_weight", weight_, kit::kFloat);
    checks::check_hidden_size(hidden_size());
    args_.gate_weight = &weight_;
    if (args_.gate_bias != nullptr) {
      bias_ = kit::adopt(*args_.gate_bias, "gate_bias");
      sizes.check("gate_bias", bias_, kit::kFloat, kit::Dim::kLogits);
      region_of("gate_bias", bias_, kit::kFloat);
      args_.gate_bias = &bias_;
    }
    args_.stream = backend.adopt_stream(args_.stream, stream_);
    if (old != nullptr) check_types_match(*old);
  }
  GateArgs(const GateArgs&) = delete;
  GateArgs& operator=(const GateArgs&) = delete;

  [[nodiscard]] const moer_gate_args* get() const { return &args_; }
  [[nodiscard]] int64_t hidden_size() const { return weight_.shape[1]; }
  [[nodiscard]] moer_dtype weight_dtype() const { return weight_.dtype; }
  [[nodiscard]] moer_dtype bias_dtype() const { return bias_.dtype; }

 private:
  void check_types_match(const moer_gate& old) const {
    if (weight_dtype() != old.weight_dtype) {
      checks::refuse_dtype("gate_weight", weight_dtype(), kit::only(old.weight_dtype));
    }
    if (bias_dtype() == old.bias_dtype) return;
    if (bias_dtype() == 0) refuse_call("gate_bias is missing, but the gate was prepared with one");
    if (old.bias_dtype == 0) refuse_call("gate_bias is given, but the gate was prepared without");
    checks::refuse_dtype("gate_bias", bias_dtype(), kit::only(old.bias_dtype));
  }

  moer_gate_args args_;
  moer_tensor weight_;
  moer_tensor bias_{};
  moer_stream stream_{};
};

}  // namespace

moer_status moer_gate_prepare(const moer_router* router, const moer_gate_args* args,
                              moer_gate** gate, moer_error* error) {
  return kit::guarded(error, [&] {
    required(gate, "gate") = nullptr;
    const Backend& backend = *required(router, "router").backend;
    backend.require(MOER_USE_HIDDEN_STATES);
    const GateArgs checked(backend, args, nullptr);
    moer_gate* made = nullptr;
    call_slot(backend.table().prepare_gate, backend.handle(), checked.get(), &made);
    std::unique_ptr<moer_gate, moer_gate::Destroy> prepared(made, {router->backend});
    *gate = new moer_gate{std::move(prepared), checked.hidden_size(), checked.weight_dtype(),
                          checked.bias_dtype()};
  });
}

moer_status moer_gate_refresh(moer_gate* gate, const moer_gate_args* args, moer_error* error) {
  return kit::guarded(error, [&] {
    const Backend& backend = required(gate, "gate").backend();
    const GateArgs checked(backend, args, gate);
    call_slot(backend.table().refresh_gate, backend.handle(), gate->prepared.get(), checked.get());
  });
}

void moer_gate_destroy(moer_gate* gate) { delete gate; }
