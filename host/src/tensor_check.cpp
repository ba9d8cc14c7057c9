#include "tensor_check.hpp"

#include <fmt/format.h>

#include <array>

#include "moe_router/kit/error.hpp"

namespace moe_router {
namespace {

constexpr std::array kDtypeNames{"", "f32", "bf16", "f16", "i32", "i64", "bool"};

[[noreturn]] void refuse(const char* name, const std::string& reason) {
  throw Error(MOER_INVALID_ARGUMENT, fmt::format("{}: {}", name, reason));
}

std::string shape_of(const moer_tensor& tensor) {
  return tensor.rank == 1 ? fmt::format("[{}]", tensor.shape[0])
                          : fmt::format("[{}, {}]", tensor.shape[0], tensor.shape[1]);
}

std::string size_or_letter(Extent extent) {
  return extent.size == Extent::kAny ? extent.letter : fmt::format("{}", extent.size);
}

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

void refuse_dtype(const char* name, moer_dtype found, Dtypes wanted) {
  std::string names;
  for (size_t dtype = 1; dtype < kDtypeNames.size(); ++dtype) {
    if ((wanted >> dtype & 1) == 0) continue;
    if (!names.empty()) names += wanted >> dtype == 1 ? " or " : ", ";
    names += kDtypeNames[dtype];
  }
  refuse(name, kit::size_of(found) != 0
                   ? fmt::format("type is {}, wanted {}", kDtypeNames[found], names)
                   : fmt::format("type is unknown ({}), wanted {}", found, names));
}

void refuse_shape(const char* name, const moer_tensor& tensor, Extent rows, Extent columns) {
  const std::string found = tensor.rank == 1 || tensor.rank == 2
                                ? "shape is " + shape_of(tensor)
                                : fmt::format("rank is {}", tensor.rank);
  std::string sizes = size_or_letter(rows);
  std::string letters = rows.letter;
  if (columns.letter != nullptr) {
    sizes += ", " + size_or_letter(columns);
    letters += fmt::format(", {}", columns.letter);
  }
  refuse(name, fmt::format("{}, wanted [{}]{}", found, sizes,
                           letters == sizes ? "" : fmt::format(" ({})", letters)));
}

void refuse_stride(const char* name, int64_t stride, int64_t width) {
  refuse(name, fmt::format("row_stride is {}, wanted at least {}", stride, width));
}

void refuse_extent(const char* name, const moer_tensor& tensor) {
  refuse(name, fmt::format("shape {} with row_stride {} does not fit in the address space",
                           shape_of(tensor), tensor.row_stride));
}

void refuse_data(const char* name, const void* data, uint64_t alignment) {
  if (data == nullptr) refuse(name, "data is NULL, but it is not empty");
  refuse(name, fmt::format("data is at {}, wanted a multiple of {} bytes", data, alignment));
}

void check_interleaved(const Region& output, const Region& other) {
  if (share_a_byte(Runs(output), Runs(other))) {
    refuse(output.name, fmt::format("overlaps {}, wanted memory of its own", other.name));
  }
}

}  // namespace moe_router
