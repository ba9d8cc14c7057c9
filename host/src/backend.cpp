#include "backend.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "moe_router/kit/structs.hpp"

namespace moe_router {
namespace {

std::string names_of(moer_uses uses) {
  return uses == 0 ? "no optional tensor" : joined(kit::names_of_uses(uses));
}

std::string not_served(moer_uses lacking, moer_uses serves) {
  return fmt::format("does not serve {}; it serves {}", names_of(lacking), names_of(serves));
}

// Why the ids do not fit the 16 bits that `packed` has for them, if they do not.
std::optional<std::string> packed_refusal(const moer_routing& routing) {
  const int ids = routing.num_physical_experts + routing.num_fused_shared_experts;
  if (ids <= MOER_MAX_PACKED_IDS) return std::nullopt;
  return fmt::format(
      "packed: num_physical_experts + num_fused_shared_experts is {}, wanted at most {}", ids,
      MOER_MAX_PACKED_IDS);
}

// No backend applies the factor, so a gate would give other logits than the model's.
[[noreturn]] void refuse_scaled_gate(float gate_scale) {
  refuse_call(
      fmt::format("gate_scale is {}, which the C API does not apply: multiply gate_weight and "
                  "gate_bias by it and set `gate_scale: 1`, or pass logits",
                  gate_scale));
}

moer_uses choose_uses(const ResolvedConfig& config, moer_uses serves) {
  if (const float scale = config.gate_scale.value_or(1); scale != 1) {
    if ((config.uses.value_or(0) & kGateUses) != 0) refuse_scaled_gate(scale);
    serves &= ~kGateUses;
  }
  const std::optional<std::string> no_packed = packed_refusal(config.routing);
  if (!config.uses) return no_packed ? serves & ~MOER_USE_PACKED : serves;
  if (no_packed && (*config.uses & MOER_USE_PACKED) != 0) refuse_call("uses has " + *no_packed);
  const moer_uses lacking = *config.uses & ~serves;
  if (lacking != 0) throw Error(MOER_UNSUPPORTED, not_served(lacking, serves));
  return *config.uses;
}

}  // namespace

Backend::Backend(const moer_plugin& table, const ResolvedConfig& config, const moer_stream* stream,
                 bool automatic)
    : table_(table),
      routing_(config.routing),
      gate_scale_(config.gate_scale.value_or(1)),
      on_cpu_(table.device == kCpu),
      handle_(nullptr, table.destroy) {
  moer_stream stream_copy;
  const DeviceArgs device(table_, config, adopt_stream(stream, stream_copy));
  const kit::Served served = probe_plugin(table_, device, automatic);
  const moer_settings exact_gate = config.exact_gate.value_or(false) ? MOER_SETTING_EXACT_GATE : 0;
  kit::require_served(served, {0, kit::settings_of(routing_) | exact_gate});
  serves_ = served.uses;
  allowed_ = uses_ = choose_uses(config, serves_);
  if ((uses_ & MOER_USE_HIDDEN_STATES) != 0) {
    allowed_ |= serves_ & (MOER_USE_GATE_IN_PLACE | MOER_USE_GATE_LOGITS);
  }

  moer_create_args args{sizeof(args), device.get(), &routing_, allowed_, nullptr};
  call_slot(table_.create, &args);
  handle_.reset(args.backend);

  info_.struct_size = sizeof(info_);
  table_.describe(handle(), &info_);
  info_.struct_size = sizeof(info_);
  if (info_.isa == nullptr) info_.isa = "unknown";
  if (on_cpu_) info_.flags |= MOER_INFO_HOST_MEMORY;
}

const moer_stream* Backend::adopt_stream(const moer_stream* stream, moer_stream& copy) const {
  if (stream == nullptr) return nullptr;
  require_streams();
  copy = kit::adopt(*stream, "stream");
  return &copy;
}

void Backend::refuse(moer_uses lacking) const {
  if (const auto refusal = packed_refusal(routing_); refusal && (lacking & MOER_USE_PACKED) != 0) {
    refuse_call(*refusal);
  }
  if (gate_scale_ != 1 && (lacking & kGateUses) != 0) refuse_scaled_gate(gate_scale_);
  if ((lacking & ~serves_) != 0) {
    throw Error(MOER_UNSUPPORTED, fmt::format("backend {} {}", printable(table_.name),
                                              not_served(lacking & ~serves_, serves_)));
  }
  refuse_call(fmt::format("the call needs {}, but the router's uses has {}", names_of(lacking),
                          names_of(uses_)));
}

}  // namespace moe_router
