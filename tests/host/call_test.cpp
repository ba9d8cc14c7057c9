// What moer_route and the gate functions accept and refuse.
#include <random>
#include <set>

#include "cases/generate.hpp"
#include "driver/call.hpp"
#include "host/fixture.hpp"
#include "moe_router/kit/floats.hpp"
#include "support/paths.hpp"

using namespace moe_router;
using namespace moe_router::test;

namespace {

constexpr int kTokens = 3;

void check_call_refused(Batch& batch, const std::vector<std::string>& words,
                        moer_status status = MOER_INVALID_ARGUMENT) {
  check_refused([&] { batch.route(); }, status, words);
  CHECK(batch.untouched());
}

// A struct of a later release.
template <class Struct>
struct Longer {
  explicit Longer(const Struct& given) : known(given) { known.struct_size = sizeof(*this); }
  Struct known;
  uint64_t later = 0;
};

// A copy of a struct's first `size` bytes, with nothing behind them for a sanitizer to miss.
template <class Struct>
std::shared_ptr<Struct> shorter(Struct given, uint64_t size) {
  given.struct_size = size;
  return {static_cast<Struct*>(std::memcpy(std::malloc(size), &given, size)), std::free};
}

std::set<const char*> bytes_of(const moer_tensor& tensor) {
  std::set<const char*> bytes;
  for (int64_t row = 0; row < tensor.shape[0]; ++row) {
    const char* start = static_cast<const char*>(tensor.data) + row * tensor.row_stride * 4;
    for (int64_t i = 0; i < tensor.shape[1] * 4; ++i) bytes.insert(start + i);
  }
  return bytes;
}

}  // namespace

TEST_CASE("the host passes every valid call on, at 1 and 2 threads") {
  const moer_uses served = router_with().uses();
  for (uint64_t seed = 0; seed < 80; ++seed) {
    const auto test = conformance::make_case(seed, {.uses = served, .max_logits = 100000});
    const Router router(Config(test.routing).set("threads", seed % 2 == 0 ? "1" : "2"));
    const auto verdict = conformance::check(test, conformance::host_target(router));
    const auto least =
        test.in["gate_weight"] ? conformance::Level::kRight : conformance::Level::kIdentical;
    CHECK_MESSAGE(verdict.level >= least, verdict.difference, test.describe());
  }
}

TEST_CASE("a wrong tensor's error gives its name, what was found and what was wanted") {
  const Router router = router_with();
  const auto check_logits = [&](const std::function<void(moer_tensor&)>& spoil, const char* text) {
    Batch batch(router, kTokens);
    spoil(batch.source);
    check_call_refused(batch, {std::string("logits: ") + text});
  };
  check_logits([](auto& t) { t.dtype = MOER_I64; }, "type is i64, wanted f32, bf16 or f16");
  check_logits([](auto& t) { t.dtype = 33; }, "type is unknown (33), wanted f32");
  check_logits([](auto& t) { t.dtype = -31; }, "type is unknown (-31)");
  check_logits([](auto& t) { t.shape[1] = 63; }, "shape is [3, 63], wanted [T, 64] (T, E)");
  check_logits([](auto& t) { t.shape[0] = -1; }, "shape is [-1, 64]");
  check_logits([](auto& t) { t.rank = 1; }, "shape is [3], wanted [T, 64]");
  check_logits([](auto& t) { t.rank = 3; }, "rank is 3, wanted [T, 64]");
  check_logits([](auto& t) { t.row_stride = 63; }, "row_stride is 63, wanted at least 64");
  check_logits([](auto& t) { t.row_stride = -64; }, "row_stride is -64");
  check_logits([](auto& t) { t.row_stride = INT64_MAX; }, "shape [3, 64] with row_stride 9223");
  check_logits([](auto& t) { t.shape[0] = int64_t{1} << 56; },
               "shape [72057594037927936, 64] with");
  check_logits([](auto& t) { t.struct_size = 0; }, "struct_size is 0, wanted 48");
  Batch batch(router, kTokens);
  batch.args.ids = batch.add(MOER_I32, kTokens, kTopK + 1);
  check_call_refused(batch, {"ids: shape is [3, 5], wanted [3, 4] (T, k + n)"});
}

TEST_CASE("each tensor's type, shape, stride, address and place in uses are checked") {
  const std::string routing =
      "routing: {use_correction_bias: true, num_fused_shared_experts: 1, num_physical_experts: 70}";
  const Router router = router_with(routing);
  const Router strict = router_with("uses: []\n" + routing);
  const Gate gate = make_gate(router);
  using Args = moer_route_args;
  struct Slot {
    std::string name;
    const moer_tensor* Args::*member;
    moer_dtype dtype;
    int64_t rows;
    int64_t columns = -1;
    int partner = 0;  // where the tensor that must come with it stands in this table
  };
  const std::vector<Slot> slots{
      {"logits", &Args::logits, MOER_BF16, kTokens, kExperts},
      {"correction_bias", &Args::correction_bias, MOER_F16, kExperts},
      {"weights", &Args::weights, MOER_F32, kTokens, kTopK + 1},
      {"ids", &Args::ids, MOER_I64, kTokens, kTopK + 1},
      {"hidden_states", &Args::hidden_states, MOER_F32, kTokens, kHidden},
      {"logits_out", &Args::logits_out, MOER_F32, kTokens, kExperts},
      {"expert_scale", &Args::expert_scale, MOER_F32, kExperts},
      {"forced_ids", &Args::forced_ids, MOER_I64, kTokens, kTopK},
      {"token_ids", &Args::token_ids, MOER_I64, kTokens, -1, 1},
      {"token_to_experts", &Args::token_to_experts, MOER_I32, 10, kTopK, -1},
      {"logical_to_physical", &Args::logical_to_physical, MOER_I32, kExperts, 2, 1},
      {"replica_count", &Args::replica_count, MOER_I64, kExperts, -1, -1},
      {"num_valid_tokens", &Args::num_valid_tokens, MOER_I32, 1},
      {"padding_mask", &Args::padding_mask, MOER_BOOL, kTokens},
      {"logical_ids", &Args::logical_ids, MOER_I32, kTokens, kTopK},
      {"packed", &Args::packed, MOER_I32, kTokens, kTopK + 1},
      {"expert_load", &Args::expert_load, MOER_I32, 70}};
  for (const Slot& slot : slots) {
    CAPTURE(slot.name);
    const bool gated = slot.name == "hidden_states" || slot.name == "logits_out";
    Batch batch(router, kTokens, gated ? &gate : nullptr);
    batch.args.correction_bias = batch.add(MOER_F32, kExperts);
    moer_tensor* tensor = nullptr;
    for (const Slot* added : {&slot + slot.partner, &slot}) {
      batch.args.*added->member = tensor = batch.add(added->dtype, added->rows, added->columns);
    }
    CHECK_NOTHROW(batch.route());

    const moer_tensor valid = *tensor;
    const auto check_spoiled = [&](auto& field, auto value, const char* reason) {
      field = value;
      check_call_refused(batch, {slot.name + ": " + reason});
      *tensor = valid;
    };
    check_spoiled(tensor->dtype, slot.dtype <= MOER_F16 ? MOER_I32 : MOER_F32, "type is");
    check_spoiled(tensor->rank, 3 - valid.rank, "shape is");
    const int fixed = valid.rank == 2 && slot.name != "logical_to_physical" ? 1 : 0;
    check_spoiled(tensor->shape[fixed], valid.shape[fixed] + 1, "shape is");
    if (slot.rows == kTokens && tensor != batch.args.logits && slot.name != "hidden_states") {
      check_spoiled(tensor->shape[0], kTokens - 1, "shape is");
    }
    if (slot.rows > 1) check_spoiled(tensor->row_stride, valid.row_stride - 1, "row_stride is");
    check_spoiled(tensor->data, nullptr, "data is NULL");
    if (slot.dtype != MOER_BOOL) {
      const int half = kit::size_of(slot.dtype) / 2;
      check_spoiled(tensor->data, static_cast<char*>(valid.data) + half, "data is at");
    }
    if (&slot >= &slots[3]) {
      check_refused([&] { strict.route(batch.args); }, MOER_INVALID_ARGUMENT,
                    {"the router's uses has no optional tensor"});
    }
    const Longer longer(valid);
    batch.args.*slot.member = &longer.known;
    CHECK_NOTHROW(batch.route());
    if (slot.partner != 0) {
      batch.args.*slot.member = nullptr;
      check_call_refused(batch, {"needs " + slot.name});
    }
  }
}

TEST_CASE("a call that lacks an input, or has two for one job, is refused") {
  const Router router = router_with();
  const Gate gate = make_gate(router);
  const auto check_spoiled = [&](const Gate* with, auto spoil, const std::string& text) {
    Batch batch(router, kTokens, with);
    spoil(batch.args, batch);
    check_call_refused(batch, {text});
  };
  using Args = moer_route_args;
  check_spoiled(
      nullptr, [](Args& a, Batch&) { a.logits = nullptr; }, "neither logits nor hidden");
  check_spoiled(
      nullptr, [](Args& a, Batch&) { a.weights = nullptr; }, "weights is NULL");
  check_spoiled(
      nullptr, [](Args& a, Batch&) { a.ids = nullptr; }, "ids is NULL");
  check_spoiled(
      &gate, [](Args& a, Batch&) { a.gate = nullptr; }, "hidden_states needs a gate");
  check_spoiled(
      &gate, [](Args& a, Batch&) { a.logits = a.hidden_states; }, "logits and hidden_states");
  check_spoiled(
      nullptr, [&](Args& a, Batch&) { a.gate = gate.get(); }, "logits and gate are both");
  check_spoiled(
      nullptr, [](Args& a, Batch&) { a.logits_out = a.logits; }, "logits_out needs");
  check_spoiled(
      nullptr, [](Args& a, Batch&) { a.forced_ids = a.token_ids = a.ids; },
      "forced_ids and a token table");
  check_spoiled(
      nullptr, [](Args& a, Batch&) { a.padding_mask = a.num_valid_tokens = a.ids; },
      "num_valid_tokens and padding_mask");
  check_spoiled(
      nullptr, [](Args& a, Batch& b) { a.correction_bias = b.add(MOER_F32, kExperts); },
      "use_correction_bias is false");

  const Router biased = router_with("routing: {use_correction_bias: true}");
  Batch batch(biased, kTokens);
  check_call_refused(batch, {"correction_bias is missing"});
  batch.args.forced_ids = batch.add(MOER_I32, kTokens, kTopK);
  CHECK(batch.route().back() == 0);
}

TEST_CASE("packed is refused, with the reason, where ids need more than 15 bits") {
  CHECK((router_with("routing: {num_physical_experts: 32768}").uses() & MOER_USE_PACKED) != 0);
  const std::string wide = "routing: {num_physical_experts: 32768, num_fused_shared_experts: 1}";
  const Router router = router_with(wide);
  CHECK((router.uses() & MOER_USE_PACKED) == 0);
  Batch batch(router, kTokens);
  batch.args.packed = batch.add(MOER_I32, kTokens, kTopK + 1);
  check_call_refused(batch, {"packed", "32769", "32768"});
  check_refused([&] { router_with("uses: [packed]\n" + wide); }, MOER_INVALID_ARGUMENT,
                {"packed", "32768"});
}

TEST_CASE("outputs may interleave, and are refused exactly when they share a byte") {
  const Router router = router_with();
  std::minstd_rand random(1);
  std::vector<int32_t> memory(256);
  int interleaved = 0;
  int refused = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t tokens = 1 + trial % 4;
    Batch batch(router, tokens);
    for (moer_tensor* tensor : {&batch.weights, &batch.ids}) {
      tensor->data = &memory[random() % 32];
      tensor->row_stride = kTopK + random() % 4 * 4;
    }
    std::set<const char*> weights = bytes_of(batch.weights);
    std::set<const char*> ids = bytes_of(batch.ids);
    const bool ranges_meet = *weights.begin() <= *ids.rbegin() && *ids.begin() <= *weights.rbegin();
    weights.merge(ids);  // leaves the shared bytes in `ids`
    CHECK((moer_route(router.get(), &batch.args, nullptr) == MOER_OK) == ids.empty());
    interleaved += ranges_meet && ids.empty() ? 1 : 0;
    refused += ids.empty() ? 0 : 1;
  }
  CHECK(interleaved > 50);
  CHECK(refused > 50);

  Batch batch(router, kTokens);
  batch.weights.data = &batch.input()[kExperts];
  check_call_refused(batch, {"weights: overlaps logits"});
}

TEST_CASE("a workspace must be there, large enough, aligned and apart from the tensors") {
  const Router router(
      config_with("backend: plain").add_plugin_dir(build_dir() / "tests/host_plugins"));
  const DeviceBuffer memory(router, 1024);
  Batch batch(router, 1);
  batch.args.workspace_size = 63;
  check_call_refused(batch, {"workspace: size is 63 bytes, wanted 64"});
  batch.args.workspace_size = 64;
  batch.args.workspace = nullptr;
  check_call_refused(batch, {"workspace: size is 0 bytes, wanted 64"});
  batch.args.workspace = static_cast<char*>(memory.data()) + 32;
  check_call_refused(batch, {"workspace: data is at", "a multiple of 64"});
  batch.args.workspace = batch.source.data = memory.data();
  check_call_refused(batch, {"workspace: overlaps logits"});
}

TEST_CASE("a million tokens need no more workspace than ten thousand") {
  for (const std::string threads : {"1", "2", "64"}) {
    const Router router(config_with("threads: " + threads));
    const Gate gate = make_gate(router);
    CHECK(router.workspace(1000000).size == router.workspace(10000).size);
    CHECK(router.workspace(1000000, gate.get()).size == router.workspace(10000, gate.get()).size);
  }
  check_refused([] { (void)router_with().workspace(-1); }, MOER_INVALID_ARGUMENT,
                {"max_tokens is -1"});
}

TEST_CASE("no tokens need no memory, and are checked all the same") {
  const Router router = router_with();
  Batch batch(router, 0);
  REQUIRE(batch.source.data == nullptr);
  CHECK(batch.args.workspace == nullptr);
  CHECK_NOTHROW(batch.route());
  batch.ids.shape[1] = 5;
  check_call_refused(batch, {"ids: shape is [0, 5], wanted [0, 4]"});
}

TEST_CASE("a lent pool does the work in place of the host's, and a faulty one is refused") {
  const Router router = router_with("threads: 2");
  int64_t tasks = 0;
  const auto backwards = [](void* count, int64_t num_tasks, moer_task_fn run, void* context) {
    *static_cast<int64_t*>(count) += num_tasks;
    for (int64_t task = num_tasks - 1; task >= 0; --task) run(context, task, task % 3);
  };
  moer_thread_pool pool{sizeof(pool), &tasks, backwards, 3};
  Batch batch(router, kManyTokens, nullptr, &pool);
  CHECK(batch.route() == Batch(router, kManyTokens).route());
  CHECK(tasks > 1);
  CHECK(in_child([&] { return batch.route(), std::to_string(pool_threads().size()); }) == "0");

  pool.num_workers = 0;
  check_call_refused(batch, {"pool: num_workers is 0"});
  pool.parallel_for = nullptr;
  check_call_refused(batch, {"pool: parallel_for is NULL"});
  const auto stream = sized<moer_stream>();
  batch.args.stream = &stream;
  check_call_refused(batch, {"cpu has no streams"});
}

TEST_CASE("a client's shorter or longer structs work, unless they set an unknown field") {
  const Router router = router_with("threads: 1");
  Batch batch(router, kTokens);
  const std::vector<int32_t> expected = batch.route();
  const auto routes_the_same = [&](const moer_route_args& args) {
    batch.clear_outputs();
    router.route(args);
    return batch.output() == expected;
  };
  CHECK(routes_the_same(*shorter(batch.args, offsetof(moer_route_args, stream))));
  Longer args(batch.args);
  Longer logits(batch.source);
  args.known.logits = &logits.known;
  CHECK(routes_the_same(args.known));
  logits.later = 1;
  check_refused([&] { router.route(args.known); }, MOER_UNSUPPORTED, {"logits sets a field"});
  args.later = 1;
  check_refused([&] { router.route(args.known); }, MOER_UNSUPPORTED, {"moer_route_args sets"});

  const auto cut = shorter(batch.source, offsetof(moer_tensor, shape));
  batch.args.logits = cut.get();
  check_call_refused(batch, {"logits: shape is [0, 0]"});

  Longer query(moer_workspace_args{0, kTokens, nullptr, nullptr, 0, 0, nullptr});
  CHECK(moer_router_workspace(router.get(), &query.known, nullptr) == MOER_OK);
  CHECK(query.known.size == batch.args.workspace_size);
  CHECK(query.known.struct_size == sizeof(query));
  const auto no_room = shorter(query.known, offsetof(moer_workspace_args, size));
  CHECK(moer_router_workspace(router.get(), no_room.get(), nullptr) == MOER_INVALID_ARGUMENT);
}

TEST_CASE("a gate belongs to its router, keeps its shape and types, and may outlive it") {
  auto router = std::make_unique<Router>(router_with());
  const std::vector<float> zeros(kExperts * kHidden);
  const auto weight = [&](moer_dtype dtype, int64_t rows, int64_t columns) {
    return matrix(zeros.data(), dtype, rows, columns);
  };
  const auto check_invalid = [](const std::function<void()>& action, const std::string& text) {
    check_refused(action, MOER_INVALID_ARGUMENT, {text});
  };
  const auto prepare = [&](const moer_tensor& tensor) { const Gate made(*router, tensor); };
  check_invalid([&] { prepare(weight(MOER_F32, 63, 8)); }, "shape is [63, 8], wanted [64, H]");
  check_invalid([&] { prepare(weight(MOER_F32, 64, 0)); }, "H is 0, wanted 1 to 65536");
  check_invalid([&] { prepare(weight(MOER_F32, 64, 65537)); }, "H is 65537");
  check_invalid([] { make_gate(router_with("uses: []")); }, "needs hidden_states");

  Gate gate = make_gate(*router);
  const moer_tensor flat = weight(MOER_F32, kExperts, kHidden);
  const moer_tensor bias = vector(zeros.data(), MOER_F32, kExperts);
  check_invalid([&] { gate.refresh(weight(MOER_F32, 64, 8)); }, "wanted [64, 32]");
  check_invalid([&] { gate.refresh(weight(MOER_BF16, 64, 32)); }, "type is bf16, wanted f32");
  check_invalid([&] { gate.refresh(flat, &bias); }, "prepared without");
  check_invalid([&] { Gate(*router, flat, &bias).refresh(flat); }, "prepared with one");
  {
    Batch batch(*router, kTokens, &gate);
    check_invalid([&] { router_with().route(batch.args); }, "another router prepared it");
    check_invalid([&] { (void)router_with().workspace(1, gate.get()); }, "another router");
    CHECK(batch.route().back() != kTopK - 1);
    gate.refresh(flat);
    CHECK(batch.route().back() == kTopK - 1);  // all tie, so the lowest ids win
  }
  router.reset();
  CHECK_NOTHROW(gate.refresh(flat));
}

TEST_CASE("the host supplies the memory functions of a CPU backend") {
  const Router router = router_with();
  DeviceBuffer buffer(router, 5);
  CHECK(reinterpret_cast<uintptr_t>(buffer.data()) % 256 == 0);
  buffer.upload("hello");
  std::string back(5, ' ');
  buffer.download(back.data());
  CHECK(back == "hello");
  CHECK_NOTHROW(DeviceBuffer(router, 0).upload(nullptr));
  check_refused([&] { buffer.upload(nullptr); }, MOER_INVALID_ARGUMENT, {"from is NULL"});
  check_refused([&] { const DeviceBuffer all(router, UINT64_MAX); }, MOER_OUT_OF_MEMORY, {"bytes"});
}

TEST_CASE("NULL arguments are errors, and a message is cut to fit its buffer") {
  const Router router = router_with();
  std::array<char, 8> text{};
  moer_error error{sizeof(error), text.data(), text.size()};
  CHECK(moer_route(nullptr, nullptr, nullptr) == MOER_INVALID_ARGUMENT);
  CHECK(moer_route(router.get(), nullptr, &error) == MOER_INVALID_ARGUMENT);
  CHECK(std::string(text.data()) == "args is");
  moer_router* made = nullptr;
  moer_gate* gate = nullptr;
  CHECK(moer_router_create(nullptr, nullptr, &made, nullptr) == MOER_INVALID_ARGUMENT);
  CHECK(moer_router_create(config_with().get(), nullptr, nullptr, nullptr) ==
        MOER_INVALID_ARGUMENT);
  CHECK(moer_router_workspace(router.get(), nullptr, nullptr) == MOER_INVALID_ARGUMENT);
  CHECK(moer_gate_prepare(router.get(), nullptr, &gate, nullptr) == MOER_INVALID_ARGUMENT);
  CHECK(moer_gate_refresh(nullptr, nullptr, nullptr) == MOER_INVALID_ARGUMENT);
  CHECK(moer_list_backends(nullptr, 0, nullptr, nullptr) == MOER_INVALID_ARGUMENT);
  moer_router_destroy(nullptr);
  moer_gate_destroy(nullptr);
}
