// The gate benchmark's results, as JSON and as a Markdown table.
#pragma once

#include "contenders.hpp"

namespace moe_router::bench {

struct Result {
  Job job;
  std::map<std::string, double> microseconds;
  std::map<std::string, std::string> kernels;
};

void print_json_line(const Result& result);
void print_table(const std::vector<Result>& results);

}  // namespace moe_router::bench
