// Fresh input for each timed call: one input over and over would teach the branch predictor its
// answer.
#pragma once

#include <array>
#include <vector>

#include "cases/case.hpp"

namespace moe_router::conformance {

// Enough rows that no predictor learns them.
constexpr int64_t kPoolRows = 8192;

// Calls of `tokens` rows that take the next rows of a larger call's inputs, and start over when
// those run out. They all write the first rows of its outputs. The larger call must outlive this.
class Rotation {
 public:
  Rotation(const moer_route_args& pool, int64_t tokens);
  Rotation(const Rotation&) = delete;
  Rotation& operator=(const Rotation&) = delete;

  // The same struct each time, with its inputs moved on.
  const moer_route_args& next() {
    if (next_row_ + tokens_ > pool_rows_) next_row_ = 0;
    for (const Moving& input : moving_)
      input.view->data = input.first + next_row_ * input.row_bytes;
    next_row_ += tokens_;
    return args_;
  }

 private:
  struct Moving {
    moer_tensor* view;
    std::byte* first;
    int64_t row_bytes;
  };

  moer_route_args args_;
  std::array<moer_tensor, kit::kRouteTensors.size()> views_{};
  std::vector<Moving> moving_;
  int64_t tokens_;
  int64_t pool_rows_;
  int64_t next_row_ = 0;
};

}  // namespace moe_router::conformance
