#include "host/fixture.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <random>

#include "support/paths.hpp"

namespace moe_router::test {
namespace {

std::vector<float> seeded(int64_t count) {
  std::minstd_rand random(count + 1);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 8192) / 1024 - 4;
  return values;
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
    : router_(router),
      workspace_(router, router.workspace(tokens, gate ? gate->get() : nullptr, pool).size) {
  const int64_t width = gate != nullptr ? kHidden : router.routing().num_experts;
  const int64_t slots = router.routing().top_k + router.routing().num_fused_shared_experts;
  input = seeded(tokens * width);
  output.resize(2 * tokens * slots, kUnwritten);
  source = matrix(input.data(), MOER_F32, tokens, width);
  weights = matrix(output.data(), MOER_F32, tokens, slots);
  ids = matrix(output.data() + tokens * slots, MOER_I32, tokens, slots);
  (gate != nullptr ? args.hidden_states : args.logits) = &source;
  args.gate = gate != nullptr ? gate->get() : nullptr;
  args.weights = &weights;
  args.ids = &ids;
  args.workspace = workspace_.data();
  args.workspace_size = workspace_.size();
  args.pool = pool;
}

moer_tensor* Batch::add(moer_dtype dtype, int64_t rows, int64_t columns) {
  const void* data = memory_.emplace_back(rows * std::abs(columns)).data();
  return &added_.emplace_back(columns < 0 ? vector(data, dtype, rows)
                                          : matrix(data, dtype, rows, columns));
}

bool Batch::untouched() const {
  return std::ranges::count(output, kUnwritten) == std::ssize(output);
}

const std::vector<int32_t>& Batch::route() {
  std::ranges::fill(output, kUnwritten);
  router_.route(args);
  return output;
}

Gate make_gate(const Router& router) {
  const int64_t experts = router.routing().num_experts;
  return {router, matrix(seeded(experts * kHidden).data(), MOER_F32, experts, kHidden)};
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
