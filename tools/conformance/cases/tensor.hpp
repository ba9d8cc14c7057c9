// A tensor that owns its memory, row gaps included.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "moe_router/types.h"

namespace moe_router::conformance {

// Fills all memory that holds no value. Read by mistake, it is a huge number in each float type,
// an index out of range and a true mask, so it changes the answer.
constexpr unsigned char kCanary = 0x7B;

// Where a tensor lies when a backend gets it. Device memory has canaries in place of guard pages.
enum class Edge { kEndsAtGuard, kStartsAtGuard, kAligned, kElementAligned };

struct Tensor {
  moer_dtype dtype = 0;  // 0: the tensor is absent
  int32_t rank = 0;
  int64_t rows = 0;
  int64_t columns = 0;  // 1 for a vector
  int64_t stride = 0;
  Edge edge = Edge::kEndsAtGuard;
  std::vector<unsigned char> bytes;  // from the first element to the last

  // Both start full of canaries, with `gap` unused elements between rows.
  static Tensor matrix(moer_dtype dtype, int64_t rows, int64_t columns, int64_t gap = 0);
  static Tensor vector(moer_dtype dtype, int64_t size, int64_t gap = 0);

  explicit operator bool() const { return dtype != 0; }
  bool operator==(const Tensor&) const = default;

  [[nodiscard]] uint64_t bits(int64_t row, int64_t column = 0) const;
  [[nodiscard]] float number(int64_t row, int64_t column = 0) const;
  [[nodiscard]] int64_t integer(int64_t row, int64_t column = 0) const;
  // Every element, row by row.
  [[nodiscard]] std::vector<float> numbers() const;
  [[nodiscard]] std::span<const unsigned char> row_bytes(int64_t row) const;

  // Each keeps what fits the type: the low bits, or the nearest number.
  void set_bits(int64_t row, int64_t column, uint64_t value);
  void set_number(int64_t row, int64_t column, float value);
  void set_integer(int64_t row, int64_t column, int64_t value);
  void set_row(int64_t row, std::span<const unsigned char> from);

  // Calls visit(row, column), row by row.
  template <class Visit>
  void for_each(Visit visit) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) visit(row, column);
    }
  }

  [[nodiscard]] bool gaps_hold_canaries() const;
  // The ABI's view of a copy of `bytes` at `data`.
  [[nodiscard]] moer_tensor view(void* data) const;
  // Such as "bf16[3, 8] stride 11".
  [[nodiscard]] std::string describe() const;
};

}  // namespace moe_router::conformance
