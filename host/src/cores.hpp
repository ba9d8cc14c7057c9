// The cores that this process may use.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <array>
#include <filesystem>
#include <optional>

namespace moe_router {

class CoreSet {
 public:
  // The cores of any of the process's threads: engines pin single threads, the main one included.
  static CoreSet of_process();
  // The cores of the thread that loaded this library, at that moment.
  static const CoreSet& at_load() noexcept;

  [[nodiscard]] int count() const noexcept;
  void add(const CoreSet& other) noexcept;
  void apply_to(pthread_t thread) const noexcept;

 private:
  static CoreSet of_thread(pid_t thread) noexcept;
  static const CoreSet kAtLoad;

  std::array<cpu_set_t, 8> words_{};  // 8192 cores, the most that Linux can be built for
};

// The tightest CPU quota of the process's cgroups (v1 or v2) in cores, rounded up.
// `root` holds proc/ and sys/.
std::optional<int> cgroup_core_limit(const std::filesystem::path& root = "/");

}  // namespace moe_router
