// The messages for a call that breaks the contract. They are out of line, so that a check which
// passes is a few comparisons.
#pragma once

#include <span>
#include <string>

#include "moe_router/kit/error.hpp"
#include "moe_router/kit/rows.hpp"

#define MOER_REFUSAL [[noreturn, gnu::cold, gnu::noinline]] inline void

namespace moe_router::checks {

using namespace kit;  // the checks are written in its terms

// One dimension of a wanted shape.
struct Extent {
  const char* letter = nullptr;  // NULL for a vector's columns
  int64_t size = kAnySize;
};

MOER_REFUSAL refuse_call(std::string_view message) {
  throw Error(MOER_INVALID_ARGUMENT, std::string(message));
}

MOER_REFUSAL refuse_tensor(const char* name, const std::string& reason) {
  throw Error(MOER_INVALID_ARGUMENT, std::string(name) + ": " + reason);
}

MOER_REFUSAL refuse_null(const char* name) {
  throw Error(MOER_INVALID_ARGUMENT, std::string(name) + " is NULL, but is required");
}

MOER_REFUSAL refuse_number(const char* name, int64_t found, int64_t least,
                           int64_t most = INT64_MAX) {
  const std::string wanted = most == INT64_MAX
                                 ? "at least " + std::to_string(least)
                                 : std::to_string(least) + " to " + std::to_string(most);
  throw Error(MOER_INVALID_ARGUMENT,
              std::string(name) + " is " + std::to_string(found) + ", wanted " + wanted);
}

MOER_REFUSAL refuse_both(std::string_view one, std::string_view other) {
  throw Error(MOER_INVALID_ARGUMENT, std::string(one) + " and " + std::string(other) +
                                         " are both given, wanted one of them");
}

MOER_REFUSAL refuse_alone(const char* name, const std::array<std::string_view, 2>& needs) {
  std::string text = std::string(name) + " needs " + std::string(needs[0]);
  if (!needs[1].empty()) text += " or " + std::string(needs[1]);
  throw Error(MOER_INVALID_ARGUMENT, text);
}

MOER_REFUSAL refuse_dtype(const char* name, moer_dtype found, Dtypes wanted) {
  std::string names;
  for (const DtypeRow& row : kDtypes) {
    if (!holds(wanted, row.dtype)) continue;
    if (!names.empty()) names += wanted >> row.dtype == 1 ? " or " : ", ";
    names += row.name;
  }
  const std::string type =
      size_of(found) != 0 ? dtype_row(found).name : "unknown (" + std::to_string(found) + ")";
  refuse_tensor(name, "type is " + type + ", wanted " + names);
}

// `shape` has room for the highest rank that its struct allows.
MOER_REFUSAL refuse_shape(const char* name, int32_t rank, std::span<const int64_t> shape,
                          std::initializer_list<Extent> wanted) {
  const std::string found = rank >= 1 && rank <= std::ssize(shape)
                                ? "shape is " + list_text(shape.first(rank))
                                : "rank is " + std::to_string(rank);
  std::string sizes;
  std::string letters;
  for (const Extent extent : wanted) {
    if (extent.letter == nullptr) continue;
    const char* comma = sizes.empty() ? "" : ", ";
    sizes += comma + (extent.size == kAnySize ? extent.letter : std::to_string(extent.size));
    letters.append(comma).append(extent.letter);
  }
  refuse_tensor(
      name, found + ", wanted [" + sizes + "]" + (letters == sizes ? "" : " (" + letters + ")"));
}

MOER_REFUSAL refuse_shape(const char* name, const moer_tensor& tensor, Extent rows,
                          Extent columns) {
  refuse_shape(name, tensor.rank, tensor.shape, {rows, columns});
}

}  // namespace moe_router::checks

#undef MOER_REFUSAL
