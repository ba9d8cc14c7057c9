#include "gpu/dispatch/dispatch.hpp"

#include <doctest/doctest.h>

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

// Notes each launch, and runs none.
struct CountingQueue : StandInQueue<32> {
  std::vector<simt::Grid>* grids;

  template <class Kernel>
  void launch(const simt::Grid& grid, const typename Kernel::Job& /*job*/) const {
    grids->push_back(grid);
  }
};

std::vector<simt::Grid> launches_for(int64_t slots, int64_t experts) {
  moer_tensor ids{sizeof(ids), nullptr, MOER_I32, 2, {slots, 1}, 1};
  auto args = kit::sized<moer_plan_args>();
  args.ids = &ids;
  args.num_experts = experts;
  args.block_size = MOER_MAX_BLOCK_SIZE;
  args.empty_slots = MOER_EMPTY_SLOTS_FIRST;
  std::vector<simt::Grid> grids;
  simt::plan(CountingQueue{{}, &grids}, args);
  return grids;
}

TEST_CASE("a plan is one launch up to 1024 slots and three beyond, with work linear in the slots") {
  for (const int64_t experts : {1, 256, 1533, 1534, 4096, MOER_MAX_PLAN_EXPERTS}) {
    CAPTURE(experts);
    CHECK(launches_for(1024, experts).size() == 1);
    uint64_t last = 0;
    for (int64_t slots = 0; slots <= INT32_MAX; slots += 1 + slots / 3) {
      CAPTURE(slots);
      const std::vector<simt::Grid> grids = launches_for(slots, experts);
      CHECK(grids.size() <= (slots <= 1024 ? 1 : 3));
      // Each block clears and scans its counters.
      CHECK(grids.back().shared_words <= simt::kMaxSharedWords);
      CHECK(grids.back().blocks <= 1 + slots / 1024);
      const uint64_t size = simt::Tiling(slots, experts, MOER_EMPTY_SLOTS_FIRST).workspace().size;
      CHECK(size >= last);
      CHECK(size <= 50 * static_cast<uint64_t>(slots));
      last = size;
    }
  }
}

}  // namespace
}  // namespace moe_router::test
