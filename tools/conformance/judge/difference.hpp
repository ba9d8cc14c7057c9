// Where two tensors first differ, in words. Each function gives nothing if they don't.
#pragma once

#include "cases/case.hpp"

namespace moe_router::conformance {

// Such as "ids[3, 0] is 7, wanted 2".
std::string mismatch(const char* name, const Tensor& got, int64_t row, int64_t column,
                     const std::string& wanted);
std::string row_difference(const char* name, const Tensor& got, const Tensor& want, int64_t row);
std::string difference(const char* name, const Tensor& got, const Tensor& want);

template <class Args>
std::string difference(const Tensors<Args>& got, const Tensors<Args>& want) {
  std::string found;
  for (const auto& row : kRows<Args>) {
    if (found.empty()) found = difference(row.name, got[row], want[row]);
  }
  return found;
}

template <class Args>
std::string written_gap(const Tensors<Args>& got) {
  for (const auto& row : kRows<Args>) {
    if (!got[row].gaps_hold_canaries()) return std::string("wrote between the rows of ") + row.name;
  }
  return {};
}

}  // namespace moe_router::conformance
