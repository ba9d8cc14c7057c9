#include "reference/dispatch.hpp"

#include <algorithm>
#include <cmath>

#include "moe_router/kit/float_mode.hpp"
#include "moe_router/kit/floats.hpp"

namespace moe_router::conformance {
namespace {

constexpr int64_t kNone = -1;

int64_t expert_of(const PlanCase& test, int64_t id) {
  if (const Tensor& map = test.in["expert_map"]) {
    id = id >= 0 && id < map.rows ? map.integer(id) : kNone;
  }
  return id >= 0 && id < test.fields.num_experts ? id : kNone;
}

// Row by row, with `tail` after the last value. An absent tensor has no elements.
void write(Tensor& tensor, const std::vector<int64_t>& values, int64_t tail = 0) {
  tensor.for_each([&](int64_t row, int64_t column) {
    const int64_t i = row * tensor.columns + column;
    tensor.set_integer(row, column, i < std::ssize(values) ? values[i] : tail);
  });
}

}  // namespace

Plan reference(const PlanCase& test) {
  const Tensor& ids = test.in["ids"];
  const int64_t slots = ids.rows * ids.columns;
  const int64_t block_size = test.fields.block_size;

  // The empty slots, then each expert's.
  std::vector<std::vector<int64_t>> runs(1 + test.fields.num_experts);
  ids.for_each([&](int64_t token, int64_t j) {
    runs[1 + expert_of(test, ids.integer(token, j))].push_back(token * ids.columns + j);
  });
  if (test.fields.empty_slots == MOER_EMPTY_SLOTS_DROP) runs[0].clear();

  std::vector<int64_t> counts, offsets, sorted_slots, block_experts, slot_rows(slots, kNone);
  for (int64_t expert = kNone; expert < test.fields.num_experts; ++expert) {
    const std::vector<int64_t>& run = runs[1 + expert];
    for (const int64_t slot : run) {
      slot_rows[slot] = std::ssize(sorted_slots);
      sorted_slots.push_back(slot);
    }
    while (std::ssize(sorted_slots) % block_size != 0) sorted_slots.push_back(slots);
    block_experts.resize(std::ssize(sorted_slots) / block_size, expert);
    offsets.push_back(std::ssize(sorted_slots));
    if (expert != kNone) counts.push_back(std::ssize(run));
  }

  Plan plan = test.out;
  write(plan["counts"], counts);
  write(plan["offsets"], offsets);
  write(plan["sorted_slots"], sorted_slots, slots);
  write(plan["slot_rows"], slot_rows);
  write(plan["block_experts"], block_experts, kNone);
  write(plan["num_padded"], {offsets.back()});
  write(plan["num_empty_blocks"], {offsets.front() / block_size});
  return plan;
}

int64_t specified_rows(const PermuteCase& test) {
  const int64_t rows = test.out["rows"].rows;
  const Tensor& num_padded = test.in["num_padded"];
  return num_padded ? std::clamp<int64_t>(num_padded.integer(0), 0, rows) : rows;
}

Tensors<moer_permute_args> reference(const PermuteCase& test) {
  const Tensor& hidden = test.in["hidden_states"];
  const int64_t width = test.fields.slots_per_token;
  const std::vector<unsigned char> zeros(hidden.columns * kit::size_of(hidden.dtype));
  Tensors<moer_permute_args> out = test.out;
  for (int64_t row = 0; row < specified_rows(test); ++row) {
    const int64_t slot = test.in["sorted_slots"].integer(row);
    const bool is_padding = slot < 0 || slot >= hidden.rows * width;
    out["rows"].set_row(row, is_padding ? std::span(zeros) : hidden.row_bytes(slot / width));
  }
  return out;
}

std::optional<int64_t> row_of_slot(const CombineCase& test, int64_t token, int64_t slot) {
  const Tensor& offsets = test.in["offsets"];
  const int64_t row = test.in["slot_rows"].integer(token, slot);
  if (row < 0 || row >= test.in["expert_outputs"].rows) return std::nullopt;
  if (row < offsets.integer(0) || row >= offsets.integer(offsets.rows - 1)) return std::nullopt;
  return row;
}

Tensors<moer_combine_args> reference(const CombineCase& test) {
  const kit::StandardFloatMode mode;
  const Tensor& weights = test.in["weights"];
  Tensors<moer_combine_args> out = test.out;
  Tensor& output = out["output"];
  for (int64_t token = 0; token < output.rows; ++token) {
    std::vector<float> sums(output.columns, 0.0F);
    for (int64_t slot = 0; slot < weights.columns; ++slot) {
      const std::optional<int64_t> row = row_of_slot(test, token, slot);
      if (!row) continue;
      const float weight = weights.number(token, slot);
      for (int64_t h = 0; h < output.columns; ++h) {
        sums[h] = std::fma(weight, test.in["expert_outputs"].number(*row, h), sums[h]);
      }
    }
    for (int64_t h = 0; h < output.columns; ++h) {
      output.set_number(token, h, std::isnan(sums[h]) ? kit::float_of(0x7FC00000U) : sums[h]);
    }
  }
  return out;
}

}  // namespace moe_router::conformance
