#include "report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <set>

namespace moe_router::bench {
namespace {

// NaN for a contender that did not run.
double time_of(const Result& result, const std::string& name) {
  const auto found = result.microseconds.find(name);
  return found == result.microseconds.end() ? NAN : found->second;
}

struct Column {
  const char* title;
  bool is_ratio;
  std::function<double(const Result&)> value;
};

Column time_column(const char* title, const char* name) {
  return {title, false, [name](const Result& result) { return time_of(result, name); }};
}

Column ratio_column(const char* title, const char* name, const char* peer) {
  return {title, true,
          [=](const Result& result) { return time_of(result, name) / time_of(result, peer); }};
}

// cpu_amx's peer multiplies in the faster of the two types.
Column amx_column(const char* title, const std::string& suffix, bool add_selection) {
  return {title, true, [=](const Result& result) {
            const double peer = std::fmin(time_of(result, "onednn_f32" + suffix),
                                          time_of(result, "onednn_bf16" + suffix));
            const double selection = add_selection ? time_of(result, "selection") : 0;
            return time_of(result, "cpu_amx") / (peer + selection);
          }};
}

std::vector<Column> columns_for(const std::vector<Result>& results) {
  std::vector<Column> columns{
      time_column("cpu_generic", "cpu_generic"),
      time_column("cpu_amx", "cpu_amx"),
      time_column("oneDNN f32 + baseline", "onednn_f32_baseline"),
      time_column("oneDNN bf16 + baseline", "onednn_bf16_baseline"),
      time_column("read", "read_weight"),
      ratio_column("cpu_generic ÷ (oneDNN f32 + baseline)", "cpu_generic", "onednn_f32_baseline"),
      ratio_column("cpu_generic ÷ oneDNN f32 alone", "cpu_generic", "onednn_f32"),
      ratio_column("cpu_generic ÷ read", "cpu_generic", "read_weight"),
      amx_column("cpu_amx ÷ (oneDNN + baseline)", "_baseline", false),
      amx_column("cpu_amx ÷ (oneDNN + our selection)", "", true),
      ratio_column("cpu_amx ÷ read", "cpu_amx", "read_weight")};
  std::erase_if(columns, [&](const Column& column) {
    return std::all_of(results.begin(), results.end(),
                       [&](const Result& result) { return std::isnan(column.value(result)); });
  });
  return columns;
}

std::string cell(const Column& column, const Result& result) {
  const double value = column.value(result);
  if (std::isnan(value)) return "";
  return fmt::format("{:.{}f}", value, column.is_ratio ? 2 : value < 100 ? 1 : 0);
}

const char* dtype_name(const Job& job) { return job.dtype == MOER_F32 ? "f32" : "bf16"; }

}  // namespace

void print_json_line(const Result& result) {
  std::vector<std::string> times, kernels;
  for (const auto& [name, time] : result.microseconds) {
    times.push_back(fmt::format(R"("{}": {:.2f})", name, time));
  }
  for (const auto& [name, kernel] : result.kernels) {
    kernels.push_back(fmt::format(R"("{}": "{}")", name, kernel));
  }
  const Job& job = result.job;
  fmt::print(R"({{"model": "{}", "hidden": {}, "dtype": "{}", "tokens": {}, "threads": {}, )"
             R"("weights": {}, "microseconds": {{{}}}, "kernels": {{{}}}}})"
             "\n",
             job.config.stem().string(), job.hidden_size, dtype_name(job), job.tokens, job.threads,
             job.weights, fmt::join(times, ", "), fmt::join(kernels, ", "));
  std::fflush(stdout);
}

void print_table(const std::vector<Result>& results) {
  std::set<std::string> kernels;
  for (const Result& result : results) {
    for (const auto& [name, kernel] : result.kernels) {
      kernels.insert(fmt::format("{} `{}`", name, kernel));
    }
  }
  fmt::print("{}, {} inputs, µs per call. Kernels: {}.\n\n", conformance::cpu_name(),
             dtype_name(results.at(0).job), fmt::join(kernels, ", "));

  const std::vector<Column> columns = columns_for(results);
  std::string rule = "|---|--:|--:|--:|";
  fmt::print("| model | threads | weights | T |");
  for (const Column& column : columns) {
    fmt::print(" {} |", column.title);
    rule += "--:|";
  }
  fmt::print("\n{}\n", rule);
  for (const Result& result : results) {
    const Job& job = result.job;
    fmt::print("| {} | {} | {} | {} |", job.config.stem().string(), job.threads, job.weights,
               job.tokens);
    for (const Column& column : columns) fmt::print(" {} |", cell(column, result));
    fmt::print("\n");
  }
}

}  // namespace moe_router::bench
