#include "timing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

namespace moe_router::cli {
namespace {

constexpr double kRunSeconds = 2e-3;  // a GPU's synchronization takes some 10 µs
constexpr size_t kLeastRuns = 3;

double seconds_for(Batch& batch, int64_t calls) {
  const auto start = std::chrono::steady_clock::now();
  batch.route(calls);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Timing time_batch(Batch& batch, double seconds, const std::function<void(double)>& progress) {
  // Twice, so that neither a cold start nor one interruption makes a short run look long enough.
  int64_t calls = 1;
  for (int long_runs = 0; long_runs < 2;) {
    if (seconds_for(batch, calls) >= kRunSeconds) {
      ++long_runs;
    } else {
      long_runs = 0;
      calls *= 2;
    }
  }
  std::vector<double> runs;
  for (double spent = 0; spent < seconds || runs.size() < kLeastRuns;) {
    if (progress) progress(std::min(spent / seconds, 1.0));
    spent += runs.emplace_back(seconds_for(batch, calls));
  }
  std::sort(runs.begin(), runs.end());
  const double scale = 1e6 / static_cast<double>(calls);
  return {runs[runs.size() / 2] * scale, runs.front() * scale,
          calls * static_cast<int64_t>(runs.size())};
}

std::string rounded(double value) {
  return fmt::format("{:.{}f}", value, int{value < 100} + int{value < 10} + int{value < 1});
}

}  // namespace moe_router::cli
