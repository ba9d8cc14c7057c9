// Times the gate and selection beside oneDNN. It prints a line of JSON per case, then a table.
#include <iostream>
#include <sstream>
#include <thread>

#include "report.hpp"

namespace moe_router::bench {
namespace {

constexpr const char* kUsage =
    "usage: bench_gate bf16|f32 THREADS,... WEIGHTS,... TOKENS,... CONFIG H [CONFIG H]...\n"
    "Calls take WEIGHTS copies of the gate's weight in turn: 1 is warm, 60 is a real model.\n";

constexpr int kTurns = 15;
constexpr double kTurnMicroseconds = 10000;

// Longer than OpenMP's threads spin for, which would take a core from the next contender.
constexpr std::chrono::milliseconds kRest{25};

std::vector<int> numbers_in(const std::string& list) {
  std::vector<int> numbers;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) {
    numbers.push_back(std::stoi(item));
    if (numbers.back() < 1) throw std::invalid_argument("found " + item + ", wanted 1 or more");
  }
  return numbers;
}

Result measure(const Job& job) {
  const Contenders named = contenders_for(job);
  std::vector<Contender> contenders;
  for (const auto& [name, contender] : named.by_name) {
    if (job.threads > 1)
      contenders.push_back(repeating([] { std::this_thread::sleep_for(kRest); }));
    contenders.push_back(contender);
  }
  const auto times = conformance::time_in_turns(contenders, {kTurns, kTurnMicroseconds});
  Result result{job, {}, named.kernels};
  const size_t step = times.size() / named.by_name.size();
  size_t end = 0;
  for (const auto& entry : named.by_name)
    result.microseconds[entry.first] = times[(end += step) - 1].microseconds;
  return result;
}

void run(const std::vector<std::string>& words) {
  const moer_dtype dtype = words[1] == "f32" ? MOER_F32 : MOER_BF16;
  std::vector<Result> results;
  for (size_t model = 5; model < words.size(); model += 2) {
    const int hidden_size = numbers_in(words[model + 1]).at(0);
    for (const int threads : numbers_in(words[2])) {
      for (const int weights : numbers_in(words[3])) {
        for (const int tokens : numbers_in(words[4])) {
          results.push_back(measure({words[model], hidden_size, dtype, tokens, threads, weights}));
          print_json_line(results.back());
        }
      }
    }
  }
  print_table(results);
}

}  // namespace
}  // namespace moe_router::bench

int main(int count, char** arguments) {
  try {
    const std::vector<std::string> words(arguments, arguments + count);
    if (count < 7 || count % 2 == 0 || (words[1] != "bf16" && words[1] != "f32")) {
      std::cerr << moe_router::bench::kUsage;
      return 2;
    }
    moe_router::bench::run(words);
    return 0;
  } catch (const std::exception& failure) {
    std::cerr << "bench_gate: " << failure.what() << '\n';
    return 1;
  }
}
