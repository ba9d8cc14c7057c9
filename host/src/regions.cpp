#include "regions.hpp"

#include <fmt/format.h>

#include "checks/refusals.hpp"

namespace moe_router {
namespace {

// A region as equal runs of bytes, `pitch` apart.
struct Runs {
  explicit Runs(const Region& region)
      : begin(region.begin), length(region.end - region.begin), pitch(length) {
    const moer_tensor* tensor = region.tensor;
    if (tensor == nullptr || tensor->shape[0] == 1) return;
    count = tensor->shape[0];
    pitch = tensor->row_stride * kit::size_of(tensor->dtype);
    length -= (count - 1) * pitch;
  }

  [[nodiscard]] bool meets(uintptr_t from, uint64_t bytes) const {
    const uint64_t first_to_end_later =
        from < begin + length ? 0 : (from - begin - length) / pitch + 1;
    return first_to_end_later < count && begin + first_to_end_later * pitch < from + bytes;
  }

  uintptr_t begin;
  uint64_t length;
  uint64_t pitch;
  uint64_t count = 1;
};

bool share_a_byte(Runs walked, Runs other) {
  if (walked.pitch == other.pitch) {
    // The pattern repeats, so the later one's first run decides.
    if (walked.begin < other.begin) std::swap(walked, other);
    walked.count = 1;
  } else if (walked.count > other.count) {
    std::swap(walked, other);
  }
  for (uint64_t run = 0; run < walked.count; ++run) {
    if (other.meets(walked.begin + run * walked.pitch, walked.length)) return true;
  }
  return false;
}

}  // namespace

void refuse_stride(const char* name, int64_t stride, int64_t width) {
  checks::refuse_tensor(name, fmt::format("row_stride is {}, wanted at least {}", stride, width));
}

void refuse_extent(const char* name, const moer_tensor& tensor) {
  checks::refuse_tensor(
      name, fmt::format("shape {} with row_stride {} does not fit in the address space",
                        checks::list_text({tensor.shape, static_cast<size_t>(tensor.rank)}),
                        tensor.row_stride));
}

void refuse_data(const char* name, const void* data, uint64_t alignment) {
  if (data == nullptr) checks::refuse_tensor(name, "data is NULL, but it is not empty");
  checks::refuse_tensor(
      name, fmt::format("data is at {}, wanted a multiple of {} bytes", data, alignment));
}

void check_interleaved(const Region& output, const Region& other) {
  if (share_a_byte(Runs(output), Runs(other))) {
    checks::refuse_tensor(output.name,
                          fmt::format("overlaps {}, wanted memory of its own", other.name));
  }
}

}  // namespace moe_router
