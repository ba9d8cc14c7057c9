#include "stacks.hpp"

#include <fmt/format.h>

#include "checks/experts.hpp"

namespace moe_router {
namespace {

// Offsets in bytes from a stack's data: of the lowest element, and past the highest.
struct Span {
  int64_t begin;
  int64_t end;
};

// Over the axes from `first_axis` on. False if it does not fit.
bool measure(const moer_stack& stack, int first_axis, Span& span) {
  const int64_t size = kit::size_of(stack.dtype);
  span = {0, size};
  for (int axis = first_axis; axis < stack.rank; ++axis) {
    int64_t reach = 0;
    int64_t& side = stack.strides[axis] < 0 ? span.begin : span.end;
    if (__builtin_mul_overflow((stack.shape[axis] - 1) * size, stack.strides[axis], &reach) ||
        __builtin_add_overflow(side, reach, &side)) {
      return false;
    }
  }
  return true;
}

// Other memory may lie between two experts, but not within one's matrix.
[[gnu::cold]] void check_each_expert(checks::StackName name, const moer_stack& stack,
                                     const Region& written) {
  Span span{};
  measure(stack, 1, span);
  const std::string text = name.text();
  for (int64_t expert = 0; expert < stack.shape[0]; ++expert) {
    const uintptr_t data = reinterpret_cast<uintptr_t>(stack.data) +
                           expert * stack.strides[0] * kit::size_of(stack.dtype);
    const Region matrix{data + span.begin, data + span.end, nullptr, text.c_str()};
    if (meet(written, matrix)) check_interleaved(written, matrix);
  }
}

void check_stack(checks::StackName name, const moer_stack& stack, std::span<const Region> written) {
  if (stack.rank == 0) return;
  const auto data = reinterpret_cast<uintptr_t>(stack.data);
  const uint64_t size = kit::size_of(stack.dtype);
  if (data == 0 || (data & (size - 1)) != 0) refuse_data(name.text().c_str(), stack.data, size);
  Span span{};
  const bool fits = measure(stack, 0, span);
  const Region whole{data + span.begin, data + span.end, nullptr, nullptr};
  if (!fits || whole.begin > data || whole.end < data) {
    const auto axes = static_cast<size_t>(stack.rank);
    name.refuse(fmt::format("shape {} with strides {} does not fit in the address space",
                            checks::list_text({stack.shape, axes}),
                            checks::list_text({stack.strides, axes})));
  }
  for (const Region& region : written) {
    if (meet(region, whole)) check_each_expert(name, stack, region);
  }
}

}  // namespace

void check_memory(const char* name, const moer_projection& projection,
                  std::span<const Region> written) {
  for (const auto& [part, member] : kit::kProjectionParts) {
    check_stack({name, part}, projection.*member, written);
  }
}

}  // namespace moe_router
