#include "cores.hpp"

#include <dirent.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <fstream>
#include <memory>
#include <string>

namespace moe_router {
namespace {

namespace fs = std::filesystem;

// 0 for text that starts with no number, such as "max" or "..".
int64_t number_in(std::string_view text) {
  int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

std::string first_line(const fs::path& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

// Version 2 keeps "QUOTA PERIOD" in one file, and version 1 has a file for each.
int64_t quota_in_cores(const fs::path& group) {
  std::string both = first_line(group / "cpu.max");
  if (both.empty()) {
    both = first_line(group / "cpu.cfs_quota_us") + " " + first_line(group / "cpu.cfs_period_us");
  }
  const int64_t quota = number_in(both);
  const int64_t period = number_in(both.substr(both.find(' ') + 1));
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : INT_MAX;
}

// A group's limit is also its parents'. In a container only the mount's top may exist.
int64_t tightest_quota(fs::path folder, const fs::path& group) {
  int64_t cores = quota_in_cores(folder);
  for (const fs::path& part : group.relative_path()) {
    folder /= part;
    cores = std::min(cores, quota_in_cores(folder));
  }
  return cores;
}

}  // namespace

const CoreSet CoreSet::kAtLoad = CoreSet::of_thread(0);

const CoreSet& CoreSet::at_load() noexcept { return kAtLoad; }

CoreSet CoreSet::of_thread(pid_t thread) noexcept {
  CoreSet cores;
  sched_getaffinity(thread, sizeof(cores.words_), cores.words_.data());  // an ended one has none
  return cores;
}

CoreSet CoreSet::of_process() {
  CoreSet cores = of_thread(0);
  const std::unique_ptr<DIR, int (*)(DIR*)> threads(opendir("/proc/self/task"), closedir);
  while (const dirent* entry = threads ? readdir(threads.get()) : nullptr) {
    cores.add(of_thread(static_cast<pid_t>(number_in(entry->d_name))));
  }
  return cores;
}

int CoreSet::count() const noexcept { return CPU_COUNT_S(sizeof(words_), words_.data()); }

void CoreSet::add(const CoreSet& other) noexcept {
  CPU_OR_S(sizeof(words_), words_.data(), words_.data(), other.words_.data());
}

void CoreSet::apply_to(pthread_t thread) const noexcept {
  pthread_setaffinity_np(thread, sizeof(words_), words_.data());
}

std::optional<int> cgroup_core_limit(const fs::path& root) {
  const fs::path mount = root / "sys/fs/cgroup";
  int64_t cores = INT_MAX;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // ID:CONTROLLERS:PATH
    const size_t start = line.find(':') + 1;
    const size_t end = line.find(':', start);
    if (end == std::string::npos) continue;
    const std::string controllers = line.substr(start, end - start);
    const fs::path group = line.substr(end + 1);
    if (controllers.empty()) {
      cores = std::min(cores, tightest_quota(mount, group));
    } else if (("," + controllers + ",").find(",cpu,") != std::string::npos) {
      cores = std::min(cores, tightest_quota(mount / "cpu", group));
    }
  }
  return cores < INT_MAX ? std::optional(static_cast<int>(cores)) : std::nullopt;
}

}  // namespace moe_router
