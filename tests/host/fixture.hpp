// What the host's tests share: a small router, a valid call to it, and ways to watch a failure.
#pragma once

#include <doctest/doctest.h>

#include <deque>
#include <functional>
#include <vector>

#include "suite/host_target.hpp"

namespace moe_router::test {

constexpr int kExperts = 64;
constexpr int kTopK = 4;
constexpr int kHidden = 32;
// Enough rows that a CPU backend shares them among threads.
constexpr int kManyTokens = 4096;

// kTopK of kExperts by sigmoid, then the keys in `yaml`.
Config config_with(const std::string& yaml = "");
// The same on cpu_generic.
Router router_with(const std::string& yaml = "");

// A valid call on seeded f32 input, with its outputs full of kUnwritten, whose tensors and
// arguments a test may spoil.
class Batch {
 public:
  static constexpr int32_t kUnwritten = conformance::kCanary * 0x01010101;

  Batch(const Router& router, int64_t tokens, const Gate* gate = nullptr,
        const moer_thread_pool* pool = nullptr);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  // A new tensor of zeros that lives as long as the batch. Without `columns`, a vector.
  moer_tensor* add(moer_dtype dtype, int64_t rows, int64_t columns = -1);
  [[nodiscard]] std::span<float> input() const;
  [[nodiscard]] bool untouched() const;
  void clear_outputs() const;
  // The bits of the weights, then the ids.
  const std::vector<int32_t>& output();
  // Clears the outputs, routes, and returns output().
  const std::vector<int32_t>& route();

  moer_tensor source, weights, ids;
  moer_route_args args;

 private:
  [[nodiscard]] std::array<std::span<int32_t>, 2> outputs() const;

  conformance::Target target_;
  conformance::Call call_;
  std::vector<int32_t> output_;
  std::deque<std::vector<int64_t>> memory_;
  std::deque<moer_tensor> added_;
};

// A seeded f32 gate of kHidden columns.
Gate make_gate(const Router& router);

// Fails the test unless `action` throws that status, with each of `words` in its message.
void check_refused(const std::function<void()>& action, moer_status status,
                   const std::vector<std::string>& words);
void check_holds(std::string_view text, const std::vector<std::string>& words);

// What `body` returns in a forked child. A crash, an exception or a hang fails the test.
std::string in_child(const std::function<std::string()>& body);

// The ids of the process's threads that belong to the host's pool.
std::vector<int> pool_threads();

}  // namespace moe_router::test
