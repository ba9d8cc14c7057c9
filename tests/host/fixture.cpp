#include "host/fixture.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include "cases/typical.hpp"
#include "support/paths.hpp"

namespace moe_router::test {
namespace {

// In ordinary memory on any backend, and with the test's own gate.
conformance::Target target_with(const Router& router, const Gate* gate,
                                const moer_thread_pool* pool) {
  conformance::Target target = conformance::host_target(router);
  target.memory = {};
  target.pool = pool;
  target.workspace = [&router, gate](moer_workspace_args& args) {
    args = router.workspace(args.max_tokens, gate != nullptr ? gate->get() : nullptr, args.pool);
  };
  return target;
}

// With no input but the rows.
conformance::Case bare_case(const Router& router, int64_t tokens, const Gate* gate) {
  conformance::Case test = conformance::typical_case(
      tokens, router.routing(), {tokens, MOER_F32, gate != nullptr ? kHidden : 0});
  test.in["gate_weight"] = test.in["correction_bias"] = {};
  return test;
}

template <class Element>
std::span<Element> elements(const moer_tensor* matrix) {
  return {static_cast<Element*>(matrix->data),
          static_cast<size_t>(matrix->shape[0] * matrix->shape[1])};
}

}  // namespace

Config config_with(const std::string& yaml) {
  Config config;
  config.parse("routing: {num_experts: 64, top_k: 4, scoring_func: sigmoid, renormalize: true}");
  if (!yaml.empty()) config.parse(yaml);
  return config;
}

Router router_with(const std::string& yaml) {
  return Router(config_with(yaml).set("backend", "cpu_generic"));
}

Batch::Batch(const Router& router, int64_t tokens, const Gate* gate, const moer_thread_pool* pool)
    : target_(target_with(router, gate, pool)), call_(bare_case(router, tokens, gate), target_) {
  args = call_.args();
  const auto own = [](moer_tensor& copy, const moer_tensor*& argument) {
    argument = &(copy = *argument);
  };
  own(source, gate != nullptr ? args.hidden_states : args.logits);
  own(weights, args.weights);
  own(ids, args.ids);
  args.gate = gate != nullptr ? gate->get() : nullptr;
  output_.reserve(2 * outputs()[0].size());  // so that route() allocates nothing
}

moer_tensor* Batch::add(moer_dtype dtype, int64_t rows, int64_t columns) {
  const void* data = memory_.emplace_back(rows * std::abs(columns)).data();
  return &added_.emplace_back(columns < 0 ? vector(data, dtype, rows)
                                          : matrix(data, dtype, rows, columns));
}

std::span<float> Batch::input() const { return elements<float>(call_.args().logits); }

std::array<std::span<int32_t>, 2> Batch::outputs() const {
  return {elements<int32_t>(call_.args().weights), elements<int32_t>(call_.args().ids)};
}

bool Batch::untouched() const { return call_.outputs() == call_.test().out; }

void Batch::clear_outputs() const {
  for (const std::span<int32_t> bits : outputs()) std::ranges::fill(bits, kUnwritten);
}

const std::vector<int32_t>& Batch::output() {
  output_.clear();
  for (const std::span<int32_t> bits : outputs())
    output_.insert(output_.end(), bits.begin(), bits.end());
  return output_;
}

const std::vector<int32_t>& Batch::route() {
  clear_outputs();
  target_.route(args);
  return output();
}

Gate make_gate(const Router& router) {
  conformance::Case test = conformance::typical_case(0, router.routing(), {0, MOER_F32, kHidden});
  conformance::Tensor& weight = test.in["gate_weight"];
  return {router, weight.view(weight.bytes.data())};
}

void check_holds(std::string_view text, const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    CHECK_MESSAGE(text.find(word) != std::string::npos, "no '", word, "' in: ", std::string(text));
  }
}

void check_refused(const std::function<void()>& action, moer_status status,
                   const std::vector<std::string>& words) {
  try {
    action();
    FAIL_CHECK("nothing was refused; wanted: ", words.back());
  } catch (const Error& refusal) {
    CHECK_MESSAGE(refusal.status() == status, std::string(refusal.what()));
    check_holds(refusal.what(), words);
  }
}

std::string in_child(const std::function<std::string()>& body) {
  TempDir folder;
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    try {
      folder.write("answer", body());
    } catch (const std::exception& failure) {
      std::fprintf(stderr, "the child threw: %s\n", failure.what());
      _exit(1);
    }
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  REQUIRE(status == 0);
  return read_file(folder.path() / "answer");
}

std::vector<int> pool_threads() {
  std::vector<int> ids;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    if (read_file(task.path() / "comm") == "moe-router\n") {
      ids.push_back(std::stoi(task.path().filename()));
    }
  }
  return ids;
}

}  // namespace moe_router::test
