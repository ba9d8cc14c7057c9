#include "operations.hpp"

#include <utility>

namespace moe_router::python {
namespace {

// Only infinity and NaN have every bit of the exponent set.
template <class Word>
bool are_finite(const moer_tensor& tensor, Word exponent) {
  int64_t rows = tensor.shape[0];
  int64_t columns = tensor.rank == 2 ? tensor.shape[1] : 1;
  if (tensor.row_stride == columns) columns *= std::exchange(rows, 1);
  Word found = 0;  // no bool, so that the loop is vectorized
  for (int64_t row = 0; row < rows; ++row) {
    const Word* words = kit::view_of(&tensor).row<Word>(row);
    for (int64_t column = 0; column < columns; ++column) {
      found |= (words[column] & exponent) == exponent ? -1 : 0;
    }
  }
  return found == 0;
}

bool is_finite(const moer_tensor* tensor) {
  if (tensor == nullptr) return true;
  if (tensor->dtype == MOER_F32) return are_finite<int32_t>(*tensor, 0x7F800000);
  if (tensor->dtype == MOER_BF16) return are_finite<int16_t>(*tensor, 0x7F80);
  return tensor->dtype == MOER_F16 && are_finite<int16_t>(*tensor, 0x7C00);
}

}  // namespace

std::optional<int64_t> Options::integer(const char* name) const {
  const nb::handle value = find(name);
  if (!value.is_valid()) return std::nullopt;
  if (PyIndex_Check(value.ptr()) == 0) refuse_type(name, value, "an integer");
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (overflow != 0) refuse(name, "is " + str_of(value) + ", out of range");
  return number;
}

bool Binding<moer_route_args>::declines(const moer_route_args& args, const Options& options) {
  return options.find("if_finite").is_valid() &&
         !(is_finite(args.logits) && is_finite(args.correction_bias));
}

void Binding<moer_plan_args>::complete(moer_plan_args& args, const Filling& filling) {
  const Options& options = filling.options;
  args.block_size = options.integer("block_size").value_or(1);
  args.empty_slots = options.integer("empty_slots").value_or(MOER_EMPTY_SLOTS_DROP);
  // To C, 0 asks for the default.
  const auto experts = options.integer("num_experts");
  args.num_experts = experts.value_or(0);
  if (experts) checks::check_range("num_experts", *experts, 1, MOER_MAX_PLAN_EXPERTS);
  checks::Sizes& sizes = filling.sizes;
  checks::check_before_tensors(filling.routing, args, sizes);
  const int64_t slots = checks::count_slots(args.ids->shape[0], args.ids->shape[1]);
  const int64_t rows = checks::checked_plan_rows(slots, sizes[kit::Dim::kPlanExperts], args).usual;
  sizes.fix(kit::Dim::kRows, rows);
  sizes.fix(kit::Dim::kBlocks, rows / args.block_size);
}

void Binding<moer_permute_args>::complete(moer_permute_args& args, const Filling& filling) {
  Borrowed borrowed;
  const moer_tensor* slot_rows =
      borrowed.take(filling.arrays, required("slot_rows", filling.extras[0]),
                    {.name = "slot_rows", .is_matrix = true, .per_token = true}, &filling.tokens);
  checks::Sizes sizes(filling.routing);
  sizes.check("slot_rows", *slot_rows, kit::only(MOER_I32), kit::Dim::kTokens, kit::Dim::kWidth);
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
