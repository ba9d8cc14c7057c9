// Times the CPU gates beside each other and oneDNN, and prints a Markdown table.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <span>
#include <thread>

#include "contenders.hpp"

namespace moe_router::bench {
namespace {

// The first is given in microseconds, and the others as multiples of its time.
constexpr std::array kColumns{"cpu_generic", "cpu_generic in place", "cpu_amx", "cpu_amx in place",
                              "oneDNN"};

// Longer than OpenMP's threads spin for, which would take a core from the next contender.
constexpr std::chrono::milliseconds kRest{25};

std::map<std::string, double> measure(const Job& job) {
  const auto named = contenders_for(job);
  std::vector<conformance::Contender> contenders;
  contenders.reserve(named.size() + 1);
  for (const auto& entry : named) contenders.push_back(entry.second);
  // oneDNN's name sorts last.
  if (job.threads > 1) {
    contenders.push_back(conformance::repeating([] { std::this_thread::sleep_for(kRest); }));
  }
  const auto times = conformance::time_in_turns(contenders, {.turn_microseconds = 8000});
  std::map<std::string, double> microseconds;
  auto time = times.begin();
  for (const auto& entry : named) microseconds[entry.first] = time++->microseconds;
  return microseconds;
}

void print_row(const Job& job) {
  const std::map<std::string, double> times = measure(job);
  const double base = times.at(kColumns[0]);
  fmt::print("| {} × {} | {} | {} | {:.0f} |", job.experts, job.hidden_size,
             job.dtype == MOER_F32 ? "f32" : "bf16", job.tokens, base);
  for (const char* name : std::span(kColumns).subspan(1)) {
    fmt::print(" {} |", times.contains(name) ? fmt::format("{:.2f}", times.at(name) / base) : "");
  }
  fmt::print("\n");
  std::fflush(stdout);
}

int run(int count, char** arguments) {
  std::vector<int> shapes{256, 7168, 128, 2048};
  std::vector<std::string> types{"bf16", "f32"};
  std::vector<int> batches{1, 16, 256};
  int threads = 1;
  int weights = 60;
  CLI::App app("Times the CPU gates beside each other and oneDNN");
  app.add_option("--shape", shapes, "E H")->type_size(2)->check(CLI::PositiveNumber);
  app.add_option("--dtype", types)->check(CLI::IsMember({"bf16", "f32"}));
  app.add_option("--tokens", batches)->check(CLI::PositiveNumber);
  app.add_option("--threads", threads)->check(CLI::PositiveNumber);
  app.add_option("--weights", weights, "Copies of the weight that calls take in turn; 1 stays warm")
      ->check(CLI::PositiveNumber);
  CLI11_PARSE(app, count, arguments);

  fmt::print("{}, --threads {}, --weights {}\n\n| E × H | type | T | {}, µs | {} |\n",
             conformance::cpu_name(), threads, weights, kColumns[0],
             fmt::join(std::span(kColumns).subspan(1), " | "));
  fmt::print("|---|---|--:|--:|--:|--:|--:|--:|\n");
  for (size_t i = 0; i + 1 < shapes.size(); i += 2) {
    for (const std::string& type : types) {
      for (const int tokens : batches) {
        print_row({shapes[i], shapes[i + 1], type == "f32" ? MOER_F32 : MOER_BF16, tokens, threads,
                   weights});
      }
    }
  }
  return 0;
}

}  // namespace
}  // namespace moe_router::bench

int main(int count, char** arguments) try {
  return moe_router::bench::run(count, arguments);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "bench_gate: %s\n", failure.what());
  return 1;
}
