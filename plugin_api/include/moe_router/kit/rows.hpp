// What a row of the contract says of a tensor. contract.hpp has the rows.
#pragma once

#include <string_view>
#include <type_traits>
#include <utility>

#include "moe_router/kit/dtypes.hpp"
#include "moe_router/kit/exact.hpp"
#include "moe_router/kit/view.hpp"

namespace moe_router::kit {

enum class Role {
  kInput,
  kOutput,
  kCounts,  // an output that the call adds to
};

// A dimension of a shape, with its letter in docs/routing.md.
enum class Dim {
  kNone,  // a vector's columns
  // The settings fix these.
  kOne,
  kTwo,
  kExperts,   // E
  kLogits,    // the columns of the logits, and the rows of the gate
  kPicks,     // k
  kSlots,     // k + n
  kPhysical,  // P
  kIds,       // P + n
  // The first tensor of a call that has one of these fixes it for the others.
  kTokens,       // T
  kHidden,       // the gate's H
  kVocabulary,   // V
  kReplicas,     // R
  kBiasRows,     // of correction_bias, with bias_index
  kWidth,        // W, the slots of a token in dispatch
  kMapSize,      // of a plan's expert_map
  kPlanExperts,  // L
  kRunEdges,     // L + 1
  kRows,         // M
  kBlocks,       // M / B
  kColumns,      // H in dispatch and experts
  kCount,
};

constexpr int64_t kAnySize = -1;

// A dimension's size, or kAnySize for one that each call fixes.
constexpr int64_t extent(Dim dim, const moer_routing& routing) {
  switch (dim) {
    case Dim::kNone:
    case Dim::kOne: return 1;
    case Dim::kTwo: return 2;
    case Dim::kExperts: return routing.num_experts;
    case Dim::kLogits: return logit_columns(routing);
    case Dim::kIds: return routing.num_physical_experts + routing.num_fused_shared_experts;
    case Dim::kPicks: return routing.top_k;
    case Dim::kSlots: return routing.top_k + routing.num_fused_shared_experts;
    case Dim::kPhysical: return routing.num_physical_experts;
    default: return kAnySize;
  }
}

constexpr const char* letter(Dim dim, const moer_routing& routing) {
  if (dim == Dim::kLogits && logit_columns(routing) == routing.num_experts) dim = Dim::kExperts;
  constexpr std::array<const char*, static_cast<size_t>(Dim::kCount)> kLetters{
      nullptr, "1", "2",    "E", "E + n",      "k", "k + n", "P", "P + n", "T", "H",
      "V",     "R", "rows", "W", "any length", "L", "L + 1", "M", "M / B", "H"};
  return kLetters[static_cast<size_t>(dim)];
}

// The slot that sizes an operation's workspace. Every operation since ABI 1.2 takes kCall.
enum class WorkspaceSlot { kNone, kRoute, kPlan, kCall };

// Specialized for each operation's argument struct, in contract.hpp.
template <class Args>
struct Operation;

template <class Args>
struct TensorRow {
  using Flat = typename Operation<Args>::Flat;
  using Names = std::array<std::string_view, 2>;

  const char* name;
  const moer_tensor* Args::*member;
  View Flat::*view;  // NULL for a tensor that the flat value leaves out
  Role role;
  Dtypes dtypes;
  Dim rows;
  Dim columns = Dim::kNone;
  moer_uses use = 0;  // 0 for a tensor that any call may pass
  bool required = false;
  // Each is spelled out as empty: g++ 12 cannot read a value-initialized one in a constant.
  Names needs{"", ""};     // one of these must come with it
  Names excludes{"", ""};  // none of these may
  // What messages call the excluded tensors, if not by name.
  std::string_view excluded_as = "";
  // With this tensor in the call, the vector becomes a matrix of Dim::kBiasRows rows.
  std::string_view stacked_by = "";

  [[nodiscard]] constexpr bool is_matrix() const { return columns != Dim::kNone; }
  [[nodiscard]] constexpr bool is_written() const { return role != Role::kInput; }
};

// NULL if the operation has no such tensor.
template <class Args>
constexpr const TensorRow<Args>* find_row(std::string_view name) {
  for (const TensorRow<Args>& row : Operation<Args>::kTensors) {
    if (name == row.name) return &row;
  }
  return nullptr;
}

// A row as a type, so that code which visits it is compiled with its fields as constants.
template <class Args, size_t kAt>
struct RowAt {
  static constexpr size_t kIndex = kAt;
  static constexpr TensorRow<Args> kRow = Operation<Args>::kTensors[kAt];
};

// Visitors must be inlined for the constants to fold.
#define MOER_ROW_VISITOR __attribute__((always_inline))

// Calls visit(RowAt<Args, i>) on each row in order, for as long as it returns true.
template <class Args, class Visit>
inline MOER_ROW_VISITOR bool all_rows(const Visit& visit) {
  return [&]<size_t... kAt>(std::index_sequence<kAt...>) MOER_ROW_VISITOR {
    return (visit(RowAt<Args, kAt>{}) && ...);
  }
  (std::make_index_sequence<Operation<Args>::kTensors.size()>{});
}

// Whether the rows and `other_fields` words fill the struct, with no member listed twice, inputs
// before outputs, no view of a type that View can't read, and no relation to an absent tensor.
template <class Args>
constexpr bool rows_cover(size_t other_fields) {
  const auto& rows = Operation<Args>::kTensors;
  const auto is_known = [](std::string_view name) {
    bool known = name.empty();
    for (const auto& row : Operation<Args>::kTensors) known = known || name == row.name;
    return known;
  };
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].view != nullptr && (rows[i].dtypes & ~View::kTypes) != 0) return false;
    for (size_t earlier = 0; earlier < i; ++earlier) {
      if (rows[earlier].member == rows[i].member) return false;
      if (rows[earlier].is_written() && !rows[i].is_written()) return false;
    }
    for (size_t j = 0; j < rows[i].needs.size(); ++j) {
      if (!is_known(rows[i].needs[j]) || !is_known(rows[i].excludes[j])) return false;
    }
  }
  return sizeof(Args) == (rows.size() + other_fields) * sizeof(uint64_t);
}

}  // namespace moe_router::kit
