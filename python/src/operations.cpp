#include "operations.hpp"

namespace moe_router::python {
namespace {

int64_t integer(const char* name, nb::handle value) {
  if (PyIndex_Check(value.ptr()) == 0) refuse_type(name, value, "an integer");
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (overflow != 0) refuse(name, "is " + str_of(value) + ", out of range");
  return number;
}

}  // namespace

Options parse_options(nb::handle dict) {
  using Option = std::pair<std::string_view, std::optional<int64_t> Options::*>;
  static constexpr std::array kOptions{
      Option{"i64_ids", &Options::i64_ids},
      Option{"block_size", &Options::block_size},
      Option{"num_experts", &Options::num_experts},
      Option{"empty_slots", &Options::empty_slots},
  };
  Options options;
  for_each_item(dict, [&](std::string_view name, nb::handle value) {
    const auto* found = std::ranges::find(kOptions, name, &Option::first);
    if (found == kOptions.end()) {
      throw Error(MOER_UNSUPPORTED, "this release has no option " + std::string(name));
    }
    options.*found->second = integer(found->first.data(), value);
  });
  return options;
}

void Binding<moer_plan_args>::complete(moer_plan_args& args, const Filling& filling) {
  const Options& options = filling.options;
  args.block_size = options.block_size.value_or(1);
  args.empty_slots = options.empty_slots.value_or(MOER_EMPTY_SLOTS_DROP);
  // To C, 0 asks for the default.
  args.num_experts = options.num_experts.value_or(0);
  if (options.num_experts) {
    checks::check_range("num_experts", args.num_experts, 1, MOER_MAX_PLAN_EXPERTS);
  }
  checks::Sizes& sizes = filling.sizes;
  checks::check_before_tensors(filling.routing, args, sizes);
  const int64_t slots = checks::count_slots(args.ids->shape[0], args.ids->shape[1]);
  const int64_t rows = checks::checked_plan_rows(slots, sizes[kit::Dim::kPlanExperts], args).usual;
  sizes.fix(kit::Dim::kRows, rows);
  sizes.fix(kit::Dim::kBlocks, rows / args.block_size);
}

void Binding<moer_permute_args>::complete(moer_permute_args& args, const Filling& filling) {
  checks::Sizes sizes(filling.routing);
  sizes.check("slot_rows", *filling.extra, kit::only(MOER_I32), kit::Dim::kTokens,
              kit::Dim::kWidth);
  sizes.check("hidden_states", *args.hidden_states, kit::kFloat, kit::Dim::kTokens,
              kit::Dim::kColumns);
  args.slots_per_token = sizes[kit::Dim::kWidth];
  // Graphs of release 0.2 pass it, and the rows from it on would keep what the memory held.
  args.num_padded = nullptr;
}

void Binding<moer_combine_args>::check_values(const moer_combine_args& args) {
  const moer_tensor& offsets = *args.offsets;
  const int32_t end =
      static_cast<const int32_t*>(offsets.data)[(offsets.shape[0] - 1) * offsets.row_stride];
  checks::check_range("expert_outputs: the number of rows", args.expert_outputs->shape[0], end);
}

}  // namespace moe_router::python
