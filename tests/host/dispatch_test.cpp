// What plan, permute and combine accept and refuse. The conformance suite checks their results.
#include "host/stage.hpp"

using namespace moe_router;
using namespace moe_router::test;

namespace {

// 12 slots and blocks of 5: M is 12 + 12 * 4 = 60.
constexpr int kTokens = 3;
constexpr int kBlock = 5;

template <class Args>
void check_spoiled(void (Router::*operation)(const Args&) const, Args Stage::*args,
                   const std::function<void(Stage&)>& spoil, const std::string& text) {
  const Router router = router_with();
  Stage stage(router, kTokens, kBlock);
  const auto before = stage.memory();
  spoil(stage);
  check_refused([&] { (router.*operation)(stage.*args); }, MOER_INVALID_ARGUMENT, {text});
  CHECK(stage.memory() == before);
}

}  // namespace

TEST_CASE("M depends on the shapes and settings alone") {
  const Router router = router_with();
  CHECK(router.plan_sizes(0, 16).num_rows == 0);
  CHECK(router.plan_sizes(1000).num_rows == 1000);
  CHECK(router.plan_sizes(12, 5).num_rows == 60);
  CHECK(router.plan_sizes(100, 48, 3).num_rows == 288);
  CHECK(router.plan_sizes(100, 48, 3, MOER_EMPTY_SLOTS_FIRST).num_rows == 288);
  CHECK(router.plan_sizes(101, 48, 3, MOER_EMPTY_SLOTS_FIRST).num_rows == 336);
  CHECK(router.plan_sizes(INT32_MAX).num_rows == INT32_MAX);
  check_refused([&] { (void)router.plan_sizes(INT32_MAX, 2); }, MOER_INVALID_ARGUMENT,
                {"number of rows", "2147483647"});
  check_refused([&] { (void)router.plan_sizes(-1); }, MOER_INVALID_ARGUMENT, {"num_slots is -1"});
}

TEST_CASE("a plan's workspace never falls as the slots grow, and grows linearly") {
  const Router router = router_with("threads: 8");
  uint64_t last = 0;
  for (int64_t slots = 1; slots < 1 << 28; slots += slots / 3 + 1) {
    const uint64_t size = router.plan_sizes(slots, 16).workspace_size;
    CHECK(size >= last);
    CHECK(size <= 8 * slots + 4096);
    last = size;
  }
}

TEST_CASE("a wrong plan is refused with the cause, and nothing is written") {
  const auto check = [](const std::function<void(Stage&)>& spoil, const char* text) {
    check_spoiled(&Router::plan, &Stage::plan, spoil, text);
  };
  check([](Stage& s) { s.plan.block_size = 0; }, "block_size is 0, wanted 1 to 1024");
  check([](Stage& s) { s.plan.block_size = 1025; }, "block_size is 1025");
  check([](Stage& s) { s.plan.num_experts = -1; }, "num_experts is -1, wanted 1 to 8192");
  check([](Stage& s) { s.plan.num_experts = 8193; }, "num_experts is 8193");
  check([](Stage& s) { s.plan.empty_slots = 2; }, "empty_slots is 2");
  check([](Stage& s) { s.plan.ids = nullptr; }, "ids is NULL");
  check([](Stage& s) { s.ids.dtype = MOER_F32; }, "ids: type is f32, wanted i32 or i64");
  check([](Stage& s) { s.counts.shape[0] = 63; }, "counts: shape is [63], wanted [64] (L)");
  check([](Stage& s) { s.offsets.shape[0] = 64; }, "offsets: shape is [64], wanted [65] (L + 1)");
  check([](Stage& s) { s.slot_rows.shape[1] = 3; }, "slot_rows: shape is [3, 3], wanted [3, 4]");
  check([](Stage& s) { --s.sorted_slots.shape[0]; },
        "sorted_slots: length is 59, wanted at least 60");
  check([](Stage& s) { --s.block_experts.shape[0]; },
        "block_experts: length is 11, wanted at least 12");
  check([](Stage& s) { s.slot_rows.data = s.ids.data; }, "slot_rows: overlaps ids");
  check([](Stage& s) { --s.plan.workspace_size; }, "moer_plan_sizes gives the size");
  check_refused([] { (void)router_with("routing: {num_physical_experts: 9000}").plan_sizes(1); },
                MOER_INVALID_ARGUMENT, {"by default P + n, is 9000"});
}

TEST_CASE("a wrong permute is refused with the cause, and nothing is written") {
  const auto check = [](const std::function<void(Stage&)>& spoil, const char* text) {
    check_spoiled(&Router::permute, &Stage::permute, spoil, text);
  };
  check([](Stage& s) { s.permute.slots_per_token = 0; }, "slots_per_token is 0, wanted at least 1");
  check([](Stage& s) { s.permute.slots_per_token = INT64_MAX; }, "the number of slots");
  check([](Stage& s) { s.rows.dtype = MOER_F16; }, "rows: type is f16, wanted f32");
  check([](Stage& s) { --s.rows.shape[0]; }, "rows: shape is [59, 32], wanted [60, 32] (M, H)");
  check([](Stage& s) { s.permute.sorted_slots = nullptr; }, "sorted_slots is NULL");
  check([](Stage& s) { s.hidden_states.data = s.rows.data; }, "rows: overlaps hidden_states");
}

TEST_CASE("a wrong combine is refused with the cause, and nothing is written") {
  const auto check = [](const std::function<void(Stage&)>& spoil, const char* text) {
    check_spoiled(&Router::combine, &Stage::combine, spoil, text);
  };
  check([](Stage& s) { s.output.dtype = MOER_BF16; }, "output: type is bf16, wanted f32");
  check([](Stage& s) { --s.weights.shape[1]; }, "weights: shape is [3, 3], wanted [3, 4] (T, W)");
  check([](Stage& s) { --s.output.shape[1]; }, "output: shape is [3, 31], wanted [3, 32]");
  check([](Stage& s) { s.offsets.shape[0] = 1; }, "offsets: length is 1");
  check([](Stage& s) { s.output.data = s.rows.data; }, "output: overlaps expert_outputs");
}

TEST_CASE("a router serves only the operations in its uses") {
  const Router whole = router_with();
  const Stage stage(whole, kTokens, kBlock);
  const Router planner = router_with("uses: [plan]");
  CHECK_NOTHROW(planner.plan(stage.plan));
  check_refused([&] { planner.permute(stage.permute); }, MOER_INVALID_ARGUMENT,
                {"needs permute, but the router's uses has plan"});
  check_refused([&] { planner.require(MOER_USE_COMBINE); }, MOER_INVALID_ARGUMENT,
                {"needs combine"});
  CHECK(planner.serves() == whole.uses());
}

TEST_CASE("threads change no bit of the stage") {
  const Router one = router_with("threads: 1");
  const Router three = router_with("threads: 3");
  const Stage serial(one, 50001, 48);
  const Stage shared(three, 50001, 48);
  serial.run();
  shared.run();
  CHECK((serial.memory() == shared.memory()));
}
