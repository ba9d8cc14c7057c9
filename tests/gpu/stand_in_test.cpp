#include "gpu/stand_in.hpp"

#include <doctest/doctest.h>

#include "gpu/cases.hpp"

namespace moe_router::test {
namespace {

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

TEST_CASE("the stand-in reports a vote that a lane never reaches") {
  const std::string report = report_of([](const auto& warp) {
    if (warp.lane() != 5) warp.ballot(true);
  });
  CHECK(mentions(report, "thread 32 waits at"));
  CHECK(mentions(report, "stand_in_test.cpp"));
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
