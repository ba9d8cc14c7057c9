#include <doctest/doctest.h>
#include <sys/mman.h>

#include <cstring>
#include <set>

#include "gpu/select/selector.hpp"
#include "gpu/stand_in_subject.hpp"

namespace moe_router::test {
namespace {

// The kernel for the usual calls of a router with these settings.
template <int kWidth>
std::pair<int, simt::Kind> kernel_for(const moer_routing& routing) {
  using Queue = StandInQueue<kWidth>;
  std::pair<int, simt::Kind> found;
  simt::Selector(std::type_identity<Queue>{}, routing)
      .template with_kernel<Queue>(true, [&](auto kernel) {
        found = {kernel.kKeys, kernel.kKind};
      });
  return found;
}

TEST_CASE("the kernel gives the reference's bits on random cases") {
  for (const int width : {16, 32}) CHECK_NOTHROW(check_random(stand_in(width), 400, 6000));
}

TEST_CASE("every kernel gives the reference's bits, on plain and on hard logits") {
  for (const int width : {16, 32}) {
    CAPTURE(width);
    CHECK_NOTHROW(check_each_kernel(stand_in(width), width));
    std::set<std::pair<int, simt::Kind>> kernels;
    for (const moer_routing& routing : settings_for_each_kernel(width)) {
      kernels.insert(width == 16 ? kernel_for<16>(routing) : kernel_for<32>(routing));
    }
    CHECK(kernels.size() == simt::AllSelectKernels::kSize);
  }
}

TEST_CASE("16 of 896 and 22 of 512 have kernels of their own, in registers") {
  CHECK(kernel_for<32>(settings(896, 16, MOER_SCORING_SIGMOID)) ==
        std::pair{28, simt::Kind::kBiasedSigmoid});
  CHECK(kernel_for<32>(settings(512, 22, MOER_SCORING_SIGMOID)) ==
        std::pair{16, simt::Kind::kBiasedSigmoid});
}

TEST_CASE("a fast path is taken only by calls that it names") {
  const Case test = plain_case(1, settings(256, 8, MOER_SCORING_SIGMOID), 1, MOER_F32);
  const conformance::Target memory;
  const conformance::Call call(test, memory);
  const auto selector = simt::selector_for<StandInQueue>(32, test.routing);
  CHECK(selector.call_of(call.args()).usual);
  CHECK(selector.call_of(call.args()).job.plain_stores);
  for (const auto& row : kit::kRouteTensors) {
    if (row.use == 0) continue;
    CAPTURE(row.name);
    moer_route_args args = call.args();
    args.*row.member = args.logits;
    CHECK(selector.call_of(args).usual == ((row.use & simt::kKindsHandle.uses) != 0));
    CHECK(selector.call_of(args).job.plain_stores == ((row.use & simt::kPlainStoresHandle) != 0));
  }
}

TEST_CASE("scores are right on both sides of the bounds of the branch-free division and root") {
  for (const moer_scoring_func scoring : {MOER_SCORING_SIGMOID, MOER_SCORING_SQRTSOFTPLUS}) {
    Case test = plain_case(1, settings(32, 32, scoring), 60, MOER_F32);
    for (int row = 0; row < 60; ++row) {
      for (int expert = 0; expert < 32; ++expert) {
        test.in["logits"].set_number(row, expert, (row * 32 + expert - 960) / 10.0F);
      }
    }
    CHECK_NOTHROW(stand_in(32).check(test));
  }
}

TEST_CASE("ties of every length go to the lower id") {
  const moer_routing routing = settings(256, 8, MOER_SCORING_SOFTMAX);
  Case test = plain_case(1, routing, 256, MOER_F32);
  for (int row = 0; row < 256; ++row) {
    for (int tied = 0; tied <= row; ++tied) test.in["logits"].set_number(row, tied * 37 % 256, 9);
  }
  for (const int width : {16, 32}) CHECK_NOTHROW(stand_in(width).check(test));
}

TEST_CASE("rows more than 2^32 elements apart are found") {
  const Case test = plain_case(1, settings(64, 4, MOER_SCORING_SOFTMAX), 2, MOER_BF16);
  const conformance::Target target = stand_in(32).target(test);
  const conformance::Call call(test, target);
  constexpr int64_t kStride = (int64_t{1} << 32) + 64;
  constexpr size_t kSize = 2 * (kStride + 64);
  void* memory = mmap(nullptr, kSize, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  for (const int64_t row : {0, 1}) {
    std::memcpy(static_cast<uint16_t*>(memory) + row * kStride, &test.in["logits"].bytes[row * 128],
                128);
  }
  moer_tensor far_apart = test.in["logits"].view(memory);
  far_apart.row_stride = kStride;
  moer_route_args args = call.args();
  args.logits = &far_apart;
  target.route(args);
  CHECK_NOTHROW(require_identical(call.judge(), test));
  munmap(memory, kSize);
}

}  // namespace
}  // namespace moe_router::test
