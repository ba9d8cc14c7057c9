// Times contenders in turns within one process, so that noise falls on all of them alike.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

namespace moe_router::bench {

// Makes the given number of calls, each on fresh input.
using Contender = std::function<void(int64_t calls)>;

template <class Call>
Contender repeating(Call call) {
  return [call](int64_t calls) mutable {
    for (int64_t i = 0; i < calls; ++i) call();
  };
}

inline double microseconds_of(const Contender& contender, int64_t calls) {
  const auto start = std::chrono::steady_clock::now();
  contender(calls);
  const auto elapsed = std::chrono::steady_clock::now() - start;
  return std::chrono::duration<double, std::micro>(elapsed).count();
}

// Each contender's median microseconds per call, over turns of about `turn_microseconds`.
inline std::vector<double> time_in_turns(const std::vector<Contender>& contenders, int turns = 15,
                                         double turn_microseconds = 4000) {
  std::vector<int64_t> calls(contenders.size(), 1);
  for (size_t i = 0; i < contenders.size(); ++i) {
    contenders[i](1);
    while (microseconds_of(contenders[i], calls[i]) < turn_microseconds * 0.7) calls[i] *= 2;
  }
  std::vector<std::vector<double>> times(contenders.size());
  for (int turn = 0; turn < turns; ++turn) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      times[i].push_back(microseconds_of(contenders[i], calls[i]) / static_cast<double>(calls[i]));
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& own : times) {
    std::sort(own.begin(), own.end());
    medians.push_back(own[own.size() / 2]);
  }
  return medians;
}

inline std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2);
  }
  return "an unnamed CPU";
}

}  // namespace moe_router::bench
