#include "show_routes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace moe_router::cli {
namespace {

using conformance::Tensor;

constexpr int64_t kShownRows = 4;
constexpr int64_t kShownColumns = 8;
constexpr int64_t kMostBars = 16;
constexpr int64_t kBarWidth = 48;

int digits(int64_t number) { return static_cast<int>(std::to_string(number).size()); }

void show_first_routes(const moer_routing& routing, const Tensor& ids, const Tensor& weights) {
  const int64_t width = ids.columns;
  const int id_width = digits(routing.num_physical_experts + routing.num_fused_shared_experts - 1);
  fmt::print("\nFirst routes, as expert:weight\n");
  for (int64_t row = 0; row < std::min(ids.rows, kShownRows); ++row) {
    fmt::print("  token {}", row);
    for (int64_t slot = 0; slot < width; ++slot) {
      if (slot > 0 && slot % kShownColumns == 0) fmt::print("\n{:9}", "");
      fmt::print("  {:>{}}:{:.3f}", ids.integer(row, slot), id_width, weights.number(row, slot));
    }
    fmt::print("\n");
  }
}

void show_start(std::string_view name, const Tensor& tensor) {
  const bool is_matrix = tensor.rank == 2;
  const int64_t lines = is_matrix ? std::min(tensor.rows, kShownRows) : 1;
  const int64_t width = is_matrix ? tensor.columns : tensor.rows;
  fmt::print("\n{} {}\n", name, tensor.describe());
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t at = 0; at < std::min(width, kShownColumns); ++at) {
      const auto [row, column] = is_matrix ? std::pair(line, at) : std::pair(at, int64_t{0});
      if (tensor.dtype == MOER_F32) {
        fmt::print("  {:>9.4f}", tensor.number(row, column));
      } else {
        fmt::print("  {:>9}", tensor.integer(row, column));
      }
    }
    fmt::print("{}\n", width > kShownColumns ? "  ..." : "");
  }
}

// From the ids, since a backend need not serve expert_load. Empty if they are too large to draw.
std::vector<int64_t> count_load(const moer_routing& routing, const Tensor& ids,
                                const Tensor& weights) {
  std::vector<int64_t> load(routing.num_physical_experts);
  for (int64_t row = 0; row < ids.rows; ++row) {
    for (int64_t pick = 0; pick < routing.top_k; ++pick) {
      const int64_t id = ids.integer(row, pick);
      const bool empty = id == routing.padding_id && weights.number(row, pick) == 0;
      if (empty) continue;
      // An expert_map may give any id.
      if (id >= MOER_MAX_PHYSICAL_EXPERTS) return {};
      if (id >= std::ssize(load)) load.resize(id + 1);
      ++load[id];
    }
  }
  return load;
}

void show_load(const std::vector<int64_t>& load) {
  const auto experts = static_cast<int64_t>(load.size());
  const int64_t picks = std::accumulate(load.begin(), load.end(), int64_t{0});
  const auto busiest = std::max_element(load.begin(), load.end());
  fmt::print(
      "\nExpert load: {} picks, {:.1f} per expert; the most is {} (expert {}), and {} idle\n",
      picks, static_cast<double>(picks) / static_cast<double>(experts), *busiest,
      busiest - load.begin(), std::count(load.begin(), load.end(), 0));
  const int64_t per_bar = (experts + kMostBars - 1) / kMostBars;
  std::vector<int64_t> bars((experts + per_bar - 1) / per_bar);
  for (int64_t expert = 0; expert < experts; ++expert) bars[expert / per_bar] += load[expert];
  const int64_t longest = std::max<int64_t>(*std::max_element(bars.begin(), bars.end()), 1);
  for (int64_t first = 0; first < experts; first += per_bar) {
    const int64_t last = std::min(first + per_bar, experts) - 1;
    const int64_t count = bars[first / per_bar];
    const std::string label =
        first == last ? std::to_string(first) : fmt::format("{}-{}", first, last);
    fmt::print("  {:>{}}  {:{}}  {:>{}}\n", label, 2 * digits(experts - 1) + 1,
               std::string((count * kBarWidth + longest - 1) / longest, '#'), kBarWidth, count,
               digits(longest));
  }
}

}  // namespace

void show_routes(const moer_routing& routing, const conformance::Outputs& outputs) {
  const Tensor& ids = outputs["ids"];
  const Tensor& weights = outputs["weights"];
  show_first_routes(routing, ids, weights);
  for (const auto& row : conformance::kRows<moer_route_args>) {
    if (outputs[row] && !row.required) show_start(file_name(row), outputs[row]);
  }
  if (const std::vector<int64_t> load = count_load(routing, ids, weights); !load.empty())
    show_load(load);
}

void show_plan(int64_t block_size, const conformance::Plan& plan) {
  const Tensor& counts = plan["counts"];
  int64_t taken = 0;
  for (int64_t expert = 0; expert < counts.rows; ++expert) taken += counts.integer(expert);
  const int64_t slots = plan["slot_rows"].rows * plan["slot_rows"].columns;
  fmt::print("\nPlan     {} slots, {} of them empty, fill {} of {} rows in blocks of {}\n", slots,
             slots - taken, plan["num_padded"].integer(0), plan["sorted_slots"].rows, block_size);
  for (const auto& row : conformance::kRows<moer_plan_args>) {
    if (plan[row]) show_start(row.name, plan[row]);
  }
}

}  // namespace moe_router::cli
