// Checks one call's tensors: the checks on the rows, the router's `uses`, and memory.
#pragma once

#include <array>
#include <span>

#include "checks/call.hpp"
#include "handles.hpp"
#include "regions.hpp"

namespace moe_router {

// Room for each tensor and the workspace. It is apart from MemoryCheck so that the compiler can
// keep all of that in registers.
template <class Args>
using Regions = std::array<Region, kit::Operation<Args>::kTensors.size() + 1>;

// The host's part in checks::check_call.
class MemoryCheck {
 public:
  MOER_INLINE MemoryCheck(const Backend& backend, Region* regions)
      : backend_(backend), first_(regions), next_(regions) {}

  // It gives up at a tensor of another release's size.
  [[nodiscard]] MOER_INLINE bool admit(const moer_tensor& tensor, moer_uses use) const {
    if (use != 0) backend_.require(use);
    return tensor.struct_size == sizeof(moer_tensor);
  }

  template <class Row>
  MOER_INLINE void accept(const Row& row, const moer_tensor& tensor) {
    const Region region = region_of(row.name, tensor, row.dtypes);
    if (row.is_written()) return claim(region);
    add(region);
  }

  // Memory that the call writes, after all that it reads.
  MOER_INLINE void claim(const Region& region) {
    add(region);
    ++claims_;
    for (const Region* other = first_; other != next_ - 1; ++other) {
      if (meet(region, *other)) check_interleaved(next_[-1], *other);
    }
  }

  [[nodiscard]] std::span<const Region> claimed() const { return {next_ - claims_, claims_}; }

 private:
  // Field by field: a copy of the whole would load 16 bytes that were just stored as 8, and stall.
  MOER_INLINE void add(const Region& region) {
    next_->begin = region.begin;
    next_->end = region.end;
    next_->tensor = region.tensor;
    next_++->name = region.name;
  }

  const Backend& backend_;
  Region* first_;
  Region* next_;
  size_t claims_ = 0;
};

}  // namespace moe_router
