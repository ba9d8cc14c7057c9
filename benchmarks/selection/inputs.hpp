// The inputs that selection is timed on.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "moe_router/types.h"

namespace moe_router::bench {

// Calls rotate through this many rows, or the branch predictor would learn the input.
constexpr int64_t kPoolRows = 8192;

enum class Kind { kUsual, kEqualKeys, kAscendingKeys, kNanRows, kCloseBias };

struct Inputs {
  Inputs(const moer_routing& routing, moer_dtype type, Kind kind);

  [[nodiscard]] const void* row(int64_t index) const { return logits.data() + index * row_bytes; }

  moer_dtype dtype;
  int64_t row_bytes;
  std::vector<std::byte> logits;
  std::vector<float> bias;  // empty if the model has none
};

// Hands out the first row of each next batch in the pool.
class Rotation {
 public:
  explicit Rotation(int64_t tokens) : tokens_(tokens) {}

  int64_t next() {
    if (next_ + tokens_ > kPoolRows) next_ = 0;
    next_ += tokens_;
    return next_ - tokens_;
  }

 private:
  int64_t tokens_;
  int64_t next_ = 0;
};

}  // namespace moe_router::bench
