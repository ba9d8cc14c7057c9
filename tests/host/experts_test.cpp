// What `experts` accepts and refuses. The conformance suite checks its results.
#include <sys/mman.h>

#include <cmath>

#include "cases/typical.hpp"
#include "host/stage.hpp"
#include "support/paths.hpp"

using namespace moe_router;
using namespace moe_router::test;

namespace {

Router experts_router(const std::string& yaml = "") {
  return Router(config_with(yaml)
                    .set("backend", "plain_experts")
                    .add_plugin_dir(build_dir() / "tests/variants"));
}

// Three tokens for two experts with H = 64 and I = 32: a bf16 gate, MXFP4 up, and FP8 down.
conformance::ExpertsCase small_case(const moer_routing& routing) {
  using conformance::Tensor;
  conformance::Random random(1);
  conformance::ExpertsCase test{.routing = routing};
  test.fields.activation = MOER_ACTIVATION_SILU;
  test.in["hidden_states"] = normal(random, Tensor::matrix(MOER_F32, 3, 64));
  test.in["weights"] = normal(random, Tensor::matrix(MOER_F32, 3, 2));
  Tensor& ids = test.in["ids"] = Tensor::matrix(MOER_I32, 3, 2);
  ids.for_each([&](int64_t token, int64_t slot) { ids.set_integer(token, slot, slot); });
  test.out["output"] = Tensor::matrix(MOER_F32, 3, 64);
  test.projections = {
      conformance::dense_projection({"", MOER_BF16}, 2, 32, 64),
      conformance::dense_projection({"", MOER_FP4X2, MOER_E8M0, 1, 32}, 2, 32, 64),
      conformance::dense_projection({"", MOER_F8_E4M3, MOER_F32, 48, 16, true}, 2, 64, 32)};
  for (conformance::Projection& each : test.projections) {
    for (const int expert : {0, 1}) fill_expert(random, each, expert);
  }
  return test;
}

// That call, with copies of its descriptions for a test to spoil.
struct Layer {
  Layer() {
    args.hidden_states = &hidden, args.weights = &weights, args.output = &output;
    args.gate_proj = &gate, args.up_proj = &up, args.down_proj = &down;
  }
  [[nodiscard]] bool is_right() const {
    router.experts(args);
    return call.judge().level != conformance::Level::kWrong;
  }

  Router router = experts_router();
  conformance::Target target = conformance::host_target(router);
  conformance::CallOf<moer_experts_args> call{small_case(router.routing()), target};
  moer_experts_args args = call.args();
  moer_tensor hidden = *args.hidden_states, weights = *args.weights, output = *args.output;
  moer_projection gate = *args.gate_proj, up = *args.up_proj, down = *args.down_proj;
};

void check_spoiled(const std::function<void(Layer&)>& spoil, const std::string& text) {
  Layer layer;
  spoil(layer);
  check_refused([&] { layer.router.experts(layer.args); }, MOER_INVALID_ARGUMENT, {text});
  CHECK((layer.call.outputs() == layer.call.test().out));
  CHECK(layer.call.damage() == "");
}

void* writable(const moer_stack& stack) { return const_cast<void*>(stack.data); }

}  // namespace

TEST_CASE("a wrong shape or type in experts is refused by name, and nothing is written") {
  CHECK(Layer().is_right());
  const auto check = check_spoiled;
  check([](Layer& l) { l.args.up_proj = nullptr; }, "up_proj is NULL");
  check([](Layer& l) { l.args.down_proj = nullptr; }, "down_proj is NULL");
  check([](Layer& l) { l.output.dtype = MOER_F16; }, "output: type is f16, wanted f32");
  check([](Layer& l) { l.hidden.dtype = MOER_F8_E4M3; },
        "hidden_states: type is e4m3, wanted f32, bf16 or f16");
  check([](Layer& l) { --l.weights.shape[1]; }, "weights: shape is [3, 1], wanted [3, 2] (T, W)");
  check([](Layer& l) { l.up.weight.shape[2] = 64; },
        "up_proj.weight: shape is [2, 32, 64], wanted [L, I, 32] (L, I, H / 2)");
  check([](Layer& l) { l.hidden.shape[1] = l.output.shape[1] = 63; },
        "its H is 63, wanted an even number");
  check([](Layer& l) { l.gate.weight.shape[0] = 1; },
        "gate_proj.weight: shape is [1, 32, 64], wanted [2, 32, 64] (L, I, H)");
  check([](Layer& l) { l.down.weight.rank = 4; },
        "down_proj.weight: rank is 4, wanted [2, 64, 32] (L, H, I)");
  check([](Layer& l) { l.up.weight.shape[0] = 0; },
        "the number of experts, L, is 0, wanted 1 to 8192");
  check([](Layer& l) { l.up.weight.shape[1] = -1; }, "up_proj.weight: I is -1");
  check([](Layer& l) { l.gate.weight.dtype = MOER_E8M0; },
        "gate_proj.weight: type is e8m0, wanted f32, bf16, f16, e4m3, fp4 or int4");
  check([](Layer& l) { l.up.bias = l.gate.weight; },
        "up_proj.bias: shape is [2, 32, 64], wanted [2, 32] (L, I)");
  check([](Layer& l) { l.up.bias.data = l.gate.weight.data; }, "up_proj.bias: type is unknown (0)");
  check([](Layer& l) { l.down.multiplier.dtype = MOER_BF16; },
        "down_proj.multiplier: type is bf16, wanted f32");
}

TEST_CASE("wrong scales, blocks and layouts are refused by name") {
  const auto check = check_spoiled;
  check([](Layer& l) { l.down.scales.shape[1] = 1; },
        "down_proj.scales: shape is [2, 1, 2], wanted [2, 2, 2]");
  check([](Layer& l) { l.up.scales.dtype = MOER_I32; },
        "up_proj.scales: type is i32, wanted f32, bf16, f16, e4m3 or e8m0");
  check([](Layer& l) { l.gate.scales = l.up.scales; },
        "gate_proj.scales: is given, but a weight of type bf16 has none");
  check([](Layer& l) { l.up.scales = {}; }, "up_proj.block: is given, but scales is not");
  check([](Layer& l) { l.up.block[1] = 24; }, "up_proj.block: is [1, 24], wanted");
  check([](Layer& l) { l.up.block[0] = 0; }, "up_proj.block: is [0, 32], wanted");
  check([](Layer& l) { l.up.block[1] = INT64_MAX; },
        "up_proj.scales: shape is [2, 32, 2], wanted [2, 32, 1]");
  check([](Layer& l) { l.gate.weight.strides[2] = 2; },
        "gate_proj.weight: layout has strides [2048, 64, 2]");
  check([](Layer& l) { l.down.weight.strides[1] = 1, l.down.weight.strides[2] = 64; },
        "a quantized weight can't be transposed");
}

TEST_CASE("a wrong activation or parameter is refused by name") {
  const auto check = check_spoiled;
  check([](Layer& l) { l.args.activation = 0; }, "activation is 0, wanted 1 to 8");
  check([](Layer& l) { l.args.limit = 7; }, "limit is 7, but activation silu does not use it");
  check([](Layer& l) { l.args.activation = MOER_ACTIVATION_SITU; }, "activation situ needs limit");
  check([](Layer& l) { l.args.activation = MOER_ACTIVATION_SWIGLU_OAI, l.args.limit = 7; },
        "activation swiglu_oai needs alpha");
  check([](Layer& l) { l.args.activation = MOER_ACTIVATION_SITU, l.args.gate_proj = nullptr; },
        "activation situ needs gate_proj");
  for (const float limit : {-1.0F, NAN, INFINITY}) {
    check([&](Layer& l) { l.args.activation = MOER_ACTIVATION_SITU, l.args.limit = limit; },
          "wanted a finite number above 0");
  }
  check([](Layer& l) { l.args.weights_on_input = 2; }, "weights_on_input is 2, wanted 0 to 1");
}

TEST_CASE("experts write over no input, and read no impossible address") {
  const auto check = check_spoiled;
  check([](Layer& l) { l.output.data = l.hidden.data; }, "output: overlaps hidden_states");
  check([](Layer& l) { l.output.data = writable(l.gate.weight); },
        "output: overlaps gate_proj.weight");
  check([](Layer& l) { l.up.scales.data = l.output.data; }, "output: overlaps up_proj.scales");
  check([](Layer& l) { l.args.workspace = writable(l.down.weight); },
        "workspace: overlaps down_proj.weight");
  check([](Layer& l) { --l.args.workspace_size; }, "moer_call_workspace gives the size");
  check([](Layer& l) { l.up.weight.data = nullptr; }, "up_proj.weight: data is NULL");
  check([](Layer& l) { l.gate.weight.data = static_cast<char*>(writable(l.gate.weight)) + 1; },
        "wanted a multiple of 2 bytes");
  for (const int64_t stride : {INT64_MAX, INT64_MIN, INT64_MIN / 4}) {
    check([&](Layer& l) { l.gate.weight.strides[0] = stride; },
          "does not fit in the address space");
  }
}

TEST_CASE("experts may lie more than 2^32 bytes apart, with the output between them") {
  constexpr int64_t kApart = int64_t{5} << 30;
  constexpr int64_t kBytes = int64_t{32} * 64 * 2;
  auto* memory = static_cast<char*>(mmap(nullptr, kApart + kBytes, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  REQUIRE(memory != MAP_FAILED);
  Layer layer;
  const auto* dense = static_cast<const char*>(layer.gate.weight.data);
  for (const int expert : {0, 1})
    std::memcpy(memory + expert * kApart, dense + expert * kBytes, kBytes);
  layer.gate.weight.data = memory;
  layer.gate.weight.strides[0] = kApart / 2;
  CHECK(layer.is_right());
  layer.output.data = memory + kBytes;
  layer.router.experts(layer.args);
  CHECK(std::memcmp(layer.output.data, layer.call.args().output->data, sizeof(float) * 3 * 64) ==
        0);
  munmap(memory, kApart + kBytes);
}

TEST_CASE("a projection of a later release works unless it sets a field") {
  Layer layer;
  struct {
    moer_projection known;
    uint64_t added;
  } longer{layer.up, 0};
  longer.known.struct_size = sizeof(longer);
  layer.args.up_proj = &longer.known;
  CHECK(layer.is_right());
  longer.added = 1;
  check_refused([&] { layer.router.experts(layer.args); }, MOER_UNSUPPORTED,
                {"up_proj sets a field of a later release"});
}

TEST_CASE("one question sizes any operation's workspace, without data") {
  Layer layer;
  layer.hidden.data = layer.output.data = nullptr;
  layer.up.weight.data = layer.up.scales.data = nullptr;
  CHECK(layer.router.workspace_for(layer.args).size == layer.args.workspace_size);
  layer.up.block[1] = 24;
  check_refused([&] { (void)layer.router.workspace_for(layer.args); }, MOER_INVALID_ARGUMENT,
                {"up_proj.block"});

  const Router router = router_with("threads: 2");
  const Gate gate = make_gate(router);
  const Batch batch(router, 100, &gate);
  CHECK(router.workspace_for(batch.args).size == router.workspace(100, gate.get()).size);
  const Stage stage(router, 100, 16);
  CHECK(router.workspace_for(stage.plan).size == stage.plan.workspace_size);
  CHECK(router.workspace_for(stage.combine).size == 0);

  moer_call_workspace_args asked{sizeof(asked), "sort", &batch.args, 0, 0};
  check_refused([&] { detail::call(moer_call_workspace, router.get(), &asked); }, MOER_UNSUPPORTED,
                {"no operation 'sort'"});
}

TEST_CASE("a backend without experts refuses them by name, and serves a config without uses") {
  const Layer layer;
  Config config = config_with("backend: plain");
  config.add_plugin_dir(build_dir() / "tests/host_plugins");
  check_refused([&] { Router(config).experts(layer.args); }, MOER_UNSUPPORTED,
                {"does not serve experts"});
  check_refused([&] { (void)Router(config.set("uses", "[experts]")); }, MOER_UNSUPPORTED,
                {"does not serve experts"});
}
