// `load`: which experts are hot, from saved routes.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>

#include "checkpoint/routes.hpp"
#include "command.hpp"
#include "text/json.hpp"
#include "text/text.hpp"

namespace moe_router::cli {
namespace {

using Counts = std::vector<int64_t>;

constexpr size_t kShownUnused = 6;

struct Summary {
  std::string name;
  int64_t tokens;
  Counts counts;
  Counts hottest;
  Counts unused;
  Counts rank_counts;
};

int64_t sum_of(const Counts& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

double over_mean(int64_t count, const Counts& counts) {
  return static_cast<double>(count) * static_cast<double>(counts.size()) /
         static_cast<double>(sum_of(counts));
}

// Max over mean. Nothing, if no token was routed.
std::optional<double> imbalance_of(const Counts& counts) {
  if (sum_of(counts) == 0) return std::nullopt;
  return over_mean(*std::ranges::max_element(counts), counts);
}

// The last number between dots, as in model.layers.3.mlp.gate.
Json layer_of(const std::string& name) {
  constexpr size_t kMostDigits = 9;
  Json layer;
  for (const std::string_view part : split(name, '.')) {
    const bool is_number = !part.empty() && part.find_first_not_of("0123456789") == part.npos;
    if (is_number && part.size() <= kMostDigits) layer = std::stoi(std::string(part));
  }
  return layer;
}

void print_table(const std::vector<std::vector<std::string>>& lines) {
  std::vector<size_t> widths(lines.front().size());
  for (const auto& line : lines) {
    for (size_t at = 0; at < line.size(); ++at) widths[at] = std::max(widths[at], line[at].size());
  }
  for (const auto& line : lines) {
    for (size_t at = 0; at + 1 < line.size(); ++at) fmt::print("{:{}}  ", line[at], widths[at]);
    fmt::print("{}\n", line.back());
  }
}

class Load final : public Command {
  Options options() override {
    return {{"ROUTES", "PATH", "Files from Routes.save, whose counts are added up",
             [this](const std::string& path) { paths_.push_back(path); }, true, true},
            integer("--ranks", "N", "Also show the imbalance between N expert-parallel ranks",
                    ranks_, 1, MOER_MAX_EXPERTS),
            integer("--hottest", "N", "How many of the hottest experts to name (default 4)",
                    hottest_, 1, MOER_MAX_EXPERTS),
            integer("--experts", "E", "The number of experts, for files that don't state it",
                    experts_, 1, MOER_MAX_EXPERTS),
            flag("--json", "Print JSON, with every expert's count", json_)};
  }

  void run() override {
    checkpoint::Load load;
    for (const std::string& path : paths_) load.add(path);
    if (load.routers.empty()) refuse_at(paths_.front(), "holds the routes of no router");
    const int64_t unstated = experts_ != 0 ? experts_ : guess_experts(load);
    std::vector<Summary> summaries;
    summaries.reserve(load.routers.size());
    for (const auto& [name, router] : load.routers) {
      summaries.push_back(summary_of(name, router, unstated));
    }
    // Layer 2 comes before layer 10.
    std::ranges::sort(summaries, [](const Summary& left, const Summary& right) {
      return strverscmp(left.name.c_str(), right.name.c_str()) < 0;
    });
    if (load.may_hold_padding) {
      note("files of version 1 don't mark padding, so any that `record` saw is counted");
    }
    json_ ? print_json(summaries) : print_text(summaries);
  }

  // For the routers whose files don't state their size.
  static int64_t guess_experts(const checkpoint::Load& load) {
    int64_t experts = 0;
    for (const auto& [name, router] : load.routers) {
      if (router.num_experts == 0)
        experts = std::max({experts, std::ssize(router.counts), int64_t{1}});
    }
    if (experts != 0) {
      note(
          fmt::format("the files don't state the number of experts; the highest id makes it {}, "
                      "and --experts sets it",
                      experts));
    }
    return experts;
  }

  [[nodiscard]] Summary summary_of(const std::string& name, const checkpoint::RouterLoad& router,
                                   int64_t unstated) const {
    const int64_t experts = router.num_experts != 0 ? router.num_experts : unstated;
    if (experts_ != 0 && (experts_ != experts || experts_ < std::ssize(router.counts))) {
      refuse_at(name, fmt::format("has {} experts in these files, and --experts is {}",
                                  std::max(experts, std::ssize(router.counts)), experts_));
    }
    if (ranks_ > experts) {
      refuse_at(name, fmt::format("has {} experts, fewer than --ranks {}", experts, ranks_));
    }
    Counts counts = router.counts;
    counts.resize(experts);
    Counts hottest;
    Counts unused;
    for (int64_t id = 0; id < experts; ++id) (counts[id] != 0 ? hottest : unused).push_back(id);
    std::ranges::stable_sort(hottest, std::greater(), [&](int64_t id) { return counts[id]; });
    hottest.resize(std::min(hottest_, std::ssize(hottest)));
    Counts rank_counts(ranks_);
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      rank_counts[rank] =
          std::accumulate(counts.begin() + rank * experts / ranks_,
                          counts.begin() + (rank + 1) * experts / ranks_, int64_t{0});
    }
    return {name, router.tokens, counts, hottest, unused, rank_counts};
  }

  void print_json(const std::vector<Summary>& summaries) const {
    const auto ratio = [](const Counts& counts) {
      const std::optional<double> imbalance = imbalance_of(counts);
      return imbalance ? Json(*imbalance) : Json();
    };
    Json list = Json::array();
    for (const Summary& each : summaries) {
      list.push_back({{"router", each.name},
                      {"layer", layer_of(each.name)},
                      {"tokens", each.tokens},
                      {"imbalance", ratio(each.counts)},
                      {"hottest", each.hottest},
                      {"unused", each.unused},
                      {"counts", each.counts}});
      if (ranks_ == 0) continue;
      list.back()["rank_imbalance"] = ratio(each.rank_counts);
      list.back()["rank_counts"] = each.rank_counts;
    }
    fmt::print("{}\n", json_text(list));
  }

  void print_text(const std::vector<Summary>& summaries) const {
    const auto ratio = [](const Counts& counts) {
      const std::optional<double> imbalance = imbalance_of(counts);
      return imbalance ? fmt::format("{:.2f}", *imbalance) : "-";
    };
    std::vector<std::vector<std::string>> lines{{"router", "tokens", "imbalance",
                                                 fmt::format("over {} ranks", ranks_),
                                                 "hottest, as expert:load/mean", "unused"}};
    for (const Summary& each : summaries) {
      std::vector<std::string> hottest;
      hottest.reserve(each.hottest.size());
      for (const int64_t id : each.hottest) {
        hottest.push_back(fmt::format("{}:{:.1f}", id, over_mean(each.counts[id], each.counts)));
      }
      const auto shown = std::span(each.unused).first(std::min(each.unused.size(), kShownUnused));
      const std::string unused =
          fmt::format("{} of {}: {}{}", each.unused.size(), each.counts.size(),
                      fmt::join(shown, " "), shown.size() < each.unused.size() ? " ..." : "");
      lines.push_back({printable(each.name), std::to_string(each.tokens), ratio(each.counts),
                       ratio(each.rank_counts), joined(hottest, " "),
                       shown.empty() ? "none" : unused});
    }
    constexpr int kRanksColumn = 3;
    for (auto& line : lines) {
      if (ranks_ == 0) line.erase(line.begin() + kRanksColumn);
    }
    print_table(lines);
  }

  std::vector<std::string> paths_;
  int64_t ranks_ = 0;
  int64_t hottest_ = 4;
  int64_t experts_ = 0;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> load_command() { return std::make_unique<Load>(); }

}  // namespace moe_router::cli
