#include "cases/case.hpp"

#include <cstdio>

namespace moe_router::conformance {
namespace {

template <class Args>
std::string describe_tensors(const Tensors<Args>& tensors) {
  std::string text;
  for (const auto& row : kRows<Args>) {
    if (!tensors[row]) continue;
    text.append(text.empty() ? "" : ", ").append(row.name).append(" " + tensors[row].describe());
  }
  return text;
}

std::string value_text(const kit::Setting& setting, double value) {
  using Type = kit::Setting::Type;
  if (setting.type == Type::kBoolean) return value != 0 ? "true" : "false";
  if (setting.type != Type::kChoice) return to_text(value);
  return std::string(setting.choices[static_cast<size_t>(value - setting.least)]);
}

template <class Args>
std::string gate_heading(const CaseOf<Args>& test, const char* operation) {
  constexpr std::array kForms{"", ", gate refreshed", ", gate in place"};
  return operation + describe_settings(test.routing) + (test.exact_gate ? ", exact_gate" : "") +
         kForms.at(static_cast<size_t>(test.gate_form));
}

}  // namespace

std::string heading(const Case& test) { return gate_heading(test, ""); }
std::string heading(const LogitsCase& test) { return gate_heading(test, "the gate alone, "); }
std::string heading(const PlanCase& test) {
  return "plan, num_experts " + std::to_string(test.fields.num_experts) + ", block_size " +
         std::to_string(test.fields.block_size) + ", empty_slots " +
         (test.fields.empty_slots == MOER_EMPTY_SLOTS_FIRST ? "first" : "drop");
}
std::string heading(const PermuteCase& test) {
  return "permute, slots_per_token " + std::to_string(test.fields.slots_per_token);
}
std::string heading(const CombineCase& /*test*/) { return "combine"; }

std::string describe_settings(const moer_routing& routing) {
  using Default = kit::Setting::Default;
  std::string text;
  for (const kit::Setting& setting : kit::kSettings) {
    const double value = setting.get(routing);
    if (setting.rule != Default::kRequired && value == setting.fallback) continue;
    text.append(text.empty() ? "" : ", ").append(setting.key);
    text.append(" " + value_text(setting, value));
  }
  return text;
}

template <class Args>
int64_t CaseOf<Args>::size_of(kit::Dim dim) const {
  for (const auto& row : kRows<Args>) {
    if (tensor(row) && row.rows == dim) return tensor(row).rows;
    if (tensor(row) && row.columns == dim) return tensor(row).columns;
  }
  return 0;
}

template <class Args>
bool CaseOf<Args>::passes(RowOf<Args> row) const {
  return tensor(row) && (row->use != MOER_USE_GATE_IN_PLACE || gate_form == GateForm::kInPlace);
}

template <class Args>
moer_uses CaseOf<Args>::uses() const {
  moer_uses used = kit::Operation<Args>::kUse;
  for (const auto& row : kRows<Args>) {
    if (passes(row)) used |= row.use;
    if (tensor(row) && row.use == MOER_USE_GATE_IN_PLACE) used |= MOER_USE_HIDDEN_STATES;
    if (out[row].dtype == MOER_I64) used |= MOER_USE_I64_IDS;
  }
  return used;
}

template <class Args>
std::string CaseOf<Args>::describe() const {
  return "  case " + std::to_string(seed) + ": " + heading(*this) +
         "\n  in: " + describe_tensors(in) + "\n  out: " + describe_tensors(out);
}

#define MOER_INSTANTIATE(name) template struct CaseOf<moer_##name##_args>;
MOER_FOR_EACH_OPERATION(MOER_INSTANTIATE)

LogitsCase logits_case(Case test) {
  LogitsCase alone{.seed = test.seed,
                   .routing = test.routing,
                   .exact_gate = test.exact_gate,
                   .gate_form = test.gate_form,
                   .spare_tokens = test.spare_tokens};
  alone.in["hidden_states"] = std::move(test.in["hidden_states"]);
  alone.in["gate_weight"] = std::move(test.in["gate_weight"]);
  alone.in["gate_bias"] = std::move(test.in["gate_bias"]);
  alone.out["logits_out"] = std::move(test.out["logits_out"]);
  return alone;
}

std::string to_text(double number) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.9g", number);
  return text.data();
}

}  // namespace moe_router::conformance
