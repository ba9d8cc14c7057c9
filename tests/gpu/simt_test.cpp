#include <doctest/doctest.h>
#include <sys/mman.h>

#include <cstring>
#include <set>

#include "gpu/checks.hpp"
#include "gpu/select/selector.hpp"
#include "gpu/stand_in.hpp"

namespace moe_router::test {
namespace {

Subject stand_in(int width) {
  return {open_plugin(MOER_STAND_IN_PLUGIN), {{"width", std::to_string(width)}}};
}

// What the stand-in reports of `body` in a block of two warps, or nothing.
template <class Body>
std::string report_of(Body body) {
  Threads threads;
  try {
    threads.run(64, 32, [&](int thread) {
      body(StandInBlock<32>{threads, {1, 64, 0}, nullptr, 0, thread});
    });
    return "";
  } catch (const std::logic_error& error) {
    return error.what();
  }
}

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

TEST_CASE("the stand-in reports a vote that a lane never reaches") {
  const std::string report = report_of([](const auto& warp) {
    if (warp.lane() != 5) warp.ballot(true);
  });
  CHECK(mentions(report, "thread 32 waits at"));
  CHECK(mentions(report, "simt_test.cpp"));
  CHECK(mentions(report, "thread 37 has returned"));
}

TEST_CASE("the stand-in reports lanes that shuffle in different places") {
  const std::string report = report_of([](const auto& warp) {
    if (warp.lane() < 16) {
      warp.shuffle_xor(1, 16);
    } else {
      warp.shuffle_xor(2, 16);
    }
  });
  CHECK(mentions(report, "thread 48 waits at"));
  CHECK(report_of([](const auto& warp) { warp.shuffle_xor(warp.lane(), 16); }).empty());
}

TEST_CASE("the stand-in reports a barrier that a warp never reaches") {
  const std::string report = report_of([](const auto& block) {
    if (block.warp() == 0) block.sync_block();
  });
  CHECK(mentions(report, "thread 0 waits at"));
  CHECK(mentions(report, "thread 32 has returned"));
}

TEST_CASE("on the stand-in a warp sees another's write only after a barrier") {
  for (const bool barrier : {true, false}) {
    std::array<int, 2> written{};
    int seen = 0;
    CHECK(report_of([&](const auto& block) {
            written[block.warp()] = 1;
            barrier ? block.sync_block() : block.sync_warp();
            seen += written[1 - block.warp()];
          }).empty());
    CHECK(seen == (barrier ? 64 : 32));
  }
}

}  // namespace
}  // namespace moe_router::test
