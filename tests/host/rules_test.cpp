// The settings and tensors that came with ABI 1.1: which combinations the host accepts.
#include "host/fixture.hpp"

using namespace moe_router;
using namespace moe_router::test;

namespace {

void check_config_refused(const std::string& yaml, const std::string& text) {
  CAPTURE(yaml);
  check_refused([&] { router_with(yaml); }, MOER_INVALID_ARGUMENT, {text});
}

std::string sparsemixer(const std::string& more = "") {
  return "routing: {scoring_func: sparsemixer, top_k: 2, renormalize: false, " + more + "}";
}

}  // namespace

TEST_CASE("a combination of rules that has no meaning is refused at create, by name") {
  check_config_refused("routing: {bias_target: logits}",
                       "bias_target logits needs use_correction_bias");
  check_config_refused("routing: {shared_weight_func: sigmoid}", "needs num_fused_shared_experts");
  const std::string joint = "routing: {shared_weight_func: joint, num_fused_shared_experts: 2, ";
  check_config_refused(joint + "scoring_func: softmax}", "joint needs scoring_func: sigmoid");
  check_config_refused(joint + "renormalize: false}", "joint needs renormalize: true");
  check_config_refused(joint + "shared_expert_weight: 2}", "joint needs shared_expert_weight: 1");
  check_config_refused("routing: {jitter_epsilon: 0.01}", "needs scoring_func: sparsemixer");
  check_config_refused("routing: {scoring_func: sparsemixer}", "sparsemixer needs top_k: 2");
  check_config_refused("routing: {scoring_func: sparsemixer, top_k: 2}",
                       "needs renormalize: false");
  check_config_refused(sparsemixer("use_correction_bias: true"),
                       "needs use_correction_bias: false");
  check_config_refused(sparsemixer("num_expert_group: 2"), "needs num_expert_group: 1");
  check_config_refused(sparsemixer("logit_softcap: 30"), "needs logit_softcap: 0");
  check_config_refused("routing: {renormalize_epsilon: 1e-30}", "wanted 0, or a number from 1e-20");
}

TEST_CASE("uses may not name a tensor without what it needs") {
  check_config_refused("uses: [bias_index]", "bias_index, which needs routing.use_correction_bias");
  check_config_refused("uses: [forced_mask]", "needs forced_ids or token_ids in uses too");
  check_config_refused("uses: [replica_offset]", "needs logical_to_physical");
  check_config_refused("uses: [dropped_weight]", "needs expert_map");
  CHECK_NOTHROW(router_with("uses: [forced_mask, token_to_experts]"));
  CHECK_NOTHROW(router_with("uses: [logits_out]"));
}

TEST_CASE("jitter_epsilon is Phi's by default, and 0 for any other scoring function") {
  CHECK(config_with(sparsemixer()).routing().jitter_epsilon == 0.01F);
  const moer_routing none = config_with(sparsemixer("jitter_epsilon: 0")).routing();
  CHECK(Config(none).routing().jitter_epsilon == 0);
  const moer_routing sigmoid = config_with().routing();
  CHECK(sigmoid.jitter_epsilon == 0);
  CHECK(Config(sigmoid).parse(sparsemixer()).routing().jitter_epsilon == 0.01F);
}

TEST_CASE("a routing struct whose reserved field is set is refused") {
  moer_routing routing = config_with().routing();
  routing.reserved = 1;
  check_refused([&] { const Config config(routing); }, MOER_UNSUPPORTED, {"later release"});
}

TEST_CASE("a later tensor is refused without what it needs, or in the wrong shape") {
  const Router router =
      router_with("routing: {use_correction_bias: true, num_fused_shared_experts: 1}");
  using Args = moer_route_args;
  const auto check = [&](const std::function<void(Args&, Batch&)>& spoil, const char* text) {
    Batch batch(router, 3);
    batch.args.correction_bias = batch.add(MOER_F32, kExperts);
    spoil(batch.args, batch);
    check_refused([&] { batch.route(); }, MOER_INVALID_ARGUMENT, {text});
    CHECK(batch.untouched());
  };
  check([](Args& a, Batch& b) { a.bias_index = b.add(MOER_I32, 3); },
        "correction_bias: shape is [64], wanted [rows, 64]");
  check([](Args& a, Batch& b) { a.correction_bias = b.add(MOER_F32, 2, kExperts); },
        "correction_bias: shape is [2, 64], wanted [64]");
  check(
      [](Args& a, Batch& b) {
        a.bias_index = b.add(MOER_I32, 3);
        a.correction_bias = b.add(MOER_F32, 0, kExperts);
      },
      "the number of rows is 0");
  check([](Args& a, Batch& b) { a.image_bias = b.add(MOER_F32, kExperts); },
        "image_bias needs image_range");
  check([](Args& a, Batch& b) { a.image_range = b.add(MOER_I32, 2); },
        "image_range needs bias_index");
  check(
      [](Args& a, Batch& b) {
        a.bias_index = b.add(MOER_I32, 3);
        a.correction_bias = b.add(MOER_F32, 1, kExperts);
        a.image_range = b.add(MOER_I32, 2);
      },
      "image_range needs image_bias");
  check([](Args& a, Batch& b) { a.forced_mask = b.add(MOER_BOOL, 3); },
        "forced_mask needs forced_ids or token_ids");
  check(
      [](Args& a, Batch& b) {
        a.forced_ids = b.add(MOER_I32, 3, kTopK);
        a.forced_mask = b.add(MOER_BOOL, 3);
        a.correction_bias = nullptr;
      },
      "correction_bias is missing");
  check([](Args& a, Batch& b) { a.replica_offset = b.add(MOER_I32, 1); },
        "replica_offset needs logical_to_physical");
  check([](Args& a, Batch& b) { a.expert_map = b.add(MOER_I32, kExperts); }, "wanted [65] (P + n)");
  check([](Args& a, Batch& b) { a.dropped_weight = b.add(MOER_F32, 3); },
        "dropped_weight needs expert_map");
  check([](Args& a, Batch& b) { a.gate_weight = b.add(MOER_F32, kExperts, 8); },
        "gate_weight needs hidden_states");
}

TEST_CASE("logits have a column for each shared expert that they weigh") {
  const Router router =
      router_with("routing: {num_fused_shared_experts: 2, shared_weight_func: sigmoid}");
  Batch batch(router, 3);
  CHECK(batch.route().back() == kExperts + 1);
  batch.source.shape[1] = kExperts;
  check_refused([&] { batch.route(); }, MOER_INVALID_ARGUMENT, {"wanted [T, 66] (T, E + n)"});
}

TEST_CASE("naming the gate in uses allows it in place and alone, and adds nothing to the list") {
  const Router router = router_with("uses: [hidden_states]");
  CHECK(router.uses() == MOER_USE_HIDDEN_STATES);
  CHECK_NOTHROW(router.require(MOER_USE_GATE_IN_PLACE | MOER_USE_GATE_LOGITS));
  check_refused([] { router_with("uses: []").require(MOER_USE_GATE_LOGITS); },
                MOER_INVALID_ARGUMENT, {"needs gate_logits"});

  const Gate gate = make_gate(router);
  Batch batch(router, 3, &gate);
  batch.args.gate_weight = batch.add(MOER_F32, kExperts, kHidden + 1);
  check_refused([&] { batch.route(); }, MOER_INVALID_ARGUMENT, {"a prepared gate excludes"});
  batch.args.gate = nullptr;
  check_refused([&] { batch.route(); }, MOER_INVALID_ARGUMENT,
                {"hidden_states: shape is [3, 32], wanted [T, 33] (T, gate_weight's H)"});
}

TEST_CASE("a gate is refused while gate_scale is not 1, and logits still route") {
  const Router router = router_with("gate_scale: 0.125");
  const std::vector<std::string> advice{"gate_scale is 0.125", "set `gate_scale: 1`"};
  check_refused([&] { make_gate(router); }, MOER_INVALID_ARGUMENT, advice);
  check_refused([] { router_with("gate_scale: 0.125\nuses: [gate_in_place]"); },
                MOER_INVALID_ARGUMENT, advice);
  Batch batch(router, 2);
  CHECK(batch.route().back() >= 0);
  batch.args.logits = nullptr;
  batch.args.hidden_states = batch.add(MOER_F32, 2, kHidden);
  batch.args.gate_weight = batch.add(MOER_F32, kExperts, kHidden);
  check_refused([&] { batch.route(); }, MOER_INVALID_ARGUMENT, advice);
  CHECK_NOTHROW(make_gate(router_with("gate_scale: 1")));
}
