#include "gpu/dispatch/dispatch.hpp"

#include <doctest/doctest.h>

#include "gpu/counting_queue.hpp"
#include "gpu/stand_in_subject.hpp"

namespace moe_router::test {
namespace {

TEST_CASE("plan, permute and combine give the reference's bits on random cases") {
  for (const int width : {16, 32})
    CHECK_NOTHROW(check_random_dispatch(stand_in(width), 100, 20000));
}

TEST_CASE("a plan is right at every size where its launches or tiles change") {
  for (const int width : {16, 32}) CHECK_NOTHROW(check_plan_sizes(stand_in(width)));
}

TEST_CASE("a plan is right where its tiles must grow") {
  CHECK_NOTHROW(stand_in(32).check(even_plan_case(1, 33000, 8, 5, 48)));
}

TEST_CASE("permute and combine take every type, in aligned and in other rows") {
  for (const int width : {16, 32}) CHECK_NOTHROW(check_dispatch_types(stand_in(width)));
}

std::vector<Launch> launches_for(int64_t slots, int64_t experts) {
  moer_tensor ids{sizeof(ids), nullptr, MOER_I32, 2, {slots, 1}, 1};
  auto args = kit::sized<moer_plan_args>();
  args.ids = &ids;
  args.num_experts = experts;
  args.block_size = MOER_MAX_BLOCK_SIZE;
  args.empty_slots = MOER_EMPTY_SLOTS_FIRST;
  const CountingQueue queue;
  simt::plan(queue, args);
  return queue.launches;
}

TEST_CASE("up to 256 slots have a plan of their own, which keeps no counter for each expert") {
  CHECK(launches_for(256, 8).front().is<simt::PlanFewSlots>());
  CHECK(launches_for(256, MOER_MAX_PLAN_EXPERTS).front().grid.shared_words ==
        launches_for(256, 8).front().grid.shared_words);
  CHECK(launches_for(257, 8).front().is<simt::SortTiles>());
}

TEST_CASE("a plan is one launch up to 1024 slots and two beyond, with work linear in the slots") {
  for (const int64_t experts : {1, 256, 1533, 1534, 4096, MOER_MAX_PLAN_EXPERTS}) {
    CAPTURE(experts);
    CHECK(launches_for(1024, experts).size() == 1);
    uint64_t last = 0;
    for (int64_t slots = 0; slots <= INT32_MAX; slots += 1 + slots / 3) {
      CAPTURE(slots);
      const std::vector<Launch> launches = launches_for(slots, experts);
      CHECK(launches.size() <= (slots <= 1024 ? 1 : 2));
      // Each block clears and scans its counters, and reads those of every other.
      const simt::Grid& grid = launches.back().grid;
      CHECK(grid.shared_words <= simt::kMaxSharedWords);
      CHECK(grid.blocks <= 1 + slots / 1024);
      CHECK((grid.blocks - 1) * (grid.blocks - 1) * experts <= 32 * slots);
      const uint64_t size = simt::Tiling(slots, experts, MOER_EMPTY_SLOTS_FIRST).workspace().size;
      CHECK(size >= last);
      CHECK(size <= 50 * static_cast<uint64_t>(slots));
      last = size;
    }
  }
}

}  // namespace
}  // namespace moe_router::test
