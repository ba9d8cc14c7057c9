#include "show_routes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace moe_router::cli {
namespace {

constexpr int64_t kShownRows = 4;
constexpr int64_t kShownColumns = 8;
constexpr int64_t kMostBars = 16;
constexpr int64_t kBarWidth = 48;

template <class Element>
Element element(const Tensor& tensor, int64_t index) {
  Element value;
  std::memcpy(&value, &tensor.bytes[index * sizeof(Element)], sizeof(Element));
  return value;
}

int64_t index_at(const Tensor& tensor, int64_t index) {
  return tensor.dtype == MOER_I64 ? element<int64_t>(tensor, index)
                                  : element<int32_t>(tensor, index);
}

int digits(int64_t number) { return static_cast<int>(std::to_string(number).size()); }

void show_first_routes(const moer_routing& routing, const Tensor& ids, const Tensor& weights) {
  const int64_t width = ids.shape[1];
  const int id_width = digits(routing.num_physical_experts + routing.num_fused_shared_experts - 1);
  fmt::print("\nFirst routes, as expert:weight\n");
  for (int64_t row = 0; row < std::min(ids.shape[0], kShownRows); ++row) {
    fmt::print("  token {}", row);
    for (int64_t slot = 0; slot < width; ++slot) {
      if (slot > 0 && slot % kShownColumns == 0) fmt::print("\n{:9}", "");
      fmt::print("  {:>{}}:{:.3f}", index_at(ids, row * width + slot), id_width,
                 element<float>(weights, row * width + slot));
    }
    fmt::print("\n");
  }
}

void show_extra(const std::string& name, const Tensor& tensor) {
  const int64_t rows = tensor.shape.size() == 2 ? tensor.shape[0] : 1;
  const int64_t width = tensor.shape.back();
  fmt::print("\n{} {}\n", name, checkpoint::shape_text(tensor.shape));
  for (int64_t row = 0; row < std::min(rows, kShownRows); ++row) {
    for (int64_t at = row * width; at < row * width + std::min(width, kShownColumns); ++at) {
      if (tensor.dtype == MOER_F32) {
        fmt::print("  {:>9.4f}", element<float>(tensor, at));
      } else {
        fmt::print("  {:>9}", index_at(tensor, at));
      }
    }
    fmt::print("{}\n", width > kShownColumns ? "  ..." : "");
  }
}

// From the ids, since a backend need not serve expert_load.
std::vector<int64_t> count_load(const moer_routing& routing, const Tensor& ids,
                                const Tensor& weights) {
  std::vector<int64_t> load(routing.num_physical_experts);
  for (int64_t row = 0; row < ids.shape[0]; ++row) {
    for (int64_t pick = 0; pick < routing.top_k; ++pick) {
      const int64_t slot = row * ids.shape[1] + pick;
      const int64_t id = index_at(ids, slot);
      const bool empty = id == routing.padding_id && element<float>(weights, slot) == 0;
      if (!empty) ++load.at(id);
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

void show_routes(const moer_routing& routing, const Tensors& outputs) {
  const Tensor& ids = outputs.at("ids");
  const Tensor& weights = outputs.at("weights");
  show_first_routes(routing, ids, weights);
  for (const auto& [name, tensor] : outputs) {
    if (name != "ids" && name != "weights") show_extra(name, tensor);
  }
  show_load(count_load(routing, ids, weights));
}

}  // namespace moe_router::cli
