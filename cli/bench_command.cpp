#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "config_options.hpp"
#include "describe.hpp"
#include "layer_input.hpp"
#include "progress.hpp"
#include "random_input.hpp"
#include "text/text.hpp"
#include "timing.hpp"

namespace moe_router::cli {
namespace {

// One input over and over would teach the branch predictor its answer.
constexpr int64_t kLeastRows = 8192;

struct Point {
  int64_t tokens;
  Timing timing;
  uint64_t workspace_size;

  [[nodiscard]] double nanoseconds_per_token() const {
    return timing.median_microseconds * 1e3 / static_cast<double>(tokens);
  }
};

class Bench final : public Command {
  Options options() override {
    Options own = input_.options();
    own.insert(own.begin(),
               list("--tokens", "T,...", "The batch sizes (default 1,64,4096)",
                    [this](const std::string& item) {
                      tokens_.push_back(to_integer("--tokens", item, 1, kMaxRandomTokens));
                    }));
    own.push_back({"--seconds", "S", "How long to time each size (default 0.5)",
                   [this](const std::string& value) { take_seconds(value); }});
    own.push_back(flag("--json", "Print JSON", json_));
    return config_.options(true, own);
  }

  void take_seconds(const std::string& value) {
    const char* const end = value.data() + value.size();
    const auto [stop, failure] = std::from_chars(value.data(), end, seconds_);
    if (failure != std::errc() || stop != end || !(seconds_ > 0 && seconds_ <= 3600)) {
      throw WrongCall("--seconds is " + in_quotes(value) +
                      ", wanted a number above 0, at most 3600");
    }
  }

  int run() override {
    if (tokens_.empty()) tokens_ = {1, 64, 4096};
    Config config = config_.load();
    Tensors inputs = layer_tensors_for_random(config, input_.hidden != 0);
    std::vector<std::string> uses = uses_of(inputs, {});
    if (input_.hidden != 0) uses.emplace_back("hidden_states");
    default_uses(config, uses);
    const Router router(config);
    const std::vector<Point> points = measure(router, std::move(inputs));
    if (json_) {
      print_json(backend_facts(router), points);
    } else {
      print_heading(router);
      print_table(points);
    }
    return kExitSuccess;
  }

  std::vector<Point> measure(const Router& router, Tensors inputs) {
    Progress progress;
    progress.show("Making the input");
    for (const int64_t tokens : tokens_) {
      rows_ = std::max(rows_, (kLeastRows + tokens - 1) / tokens * tokens);
    }
    input_.fill(inputs, router.routing(), rows_);
    rows_text_ = describe_rows(inputs);
    Batch batch(router, std::move(inputs), {});
    std::vector<Point> points;
    for (const int64_t tokens : tokens_) {
      batch.rotate(tokens);
      const Timing timing = time_batch(batch, seconds_, [&](double share) {
        progress.show(fmt::format("Timing T = {} ({} of {}): {}%", tokens, points.size() + 1,
                                  tokens_.size(), static_cast<int>(share * 10) * 10));
      });
      points.push_back({tokens, timing, batch.workspace_size()});
    }
    return points;
  }

  void print_table(const std::vector<Point>& points) const {
    constexpr std::string_view kRow = "{:>8}  {:>12}  {:>12}  {:>12}  {:>15}\n";
    fmt::print("Input    {}, rotating through {} rows\n\n", rows_text_, rows_);
    fmt::print(kRow, "tokens", "us per call", "fastest", "ns per token", "workspace bytes");
    for (const Point& point : points) {
      fmt::print(kRow, point.tokens, rounded(point.timing.median_microseconds),
                 rounded(point.timing.fastest_microseconds), rounded(point.nanoseconds_per_token()),
                 point.workspace_size);
    }
  }

  void print_json(const BackendFacts& backend, const std::vector<Point>& points) const {
    const auto or_null = [](int64_t count) { return count == 0 ? "null" : std::to_string(count); };
    std::vector<std::string> objects;
    objects.reserve(points.size());
    for (const Point& point : points) {
      objects.push_back(fmt::format(
          R"({{"tokens": {}, "microseconds": {:.4f}, "fastest_microseconds": {:.4f}, )"
          R"("nanoseconds_per_token": {:.3f}, "calls": {}, "workspace_bytes": {}, "dtype": "{}", )"
          R"("hidden": {}, "backend": {}, "isa": {}, "threads": {}, "device_name": {}}})",
          point.tokens, point.timing.median_microseconds, point.timing.fastest_microseconds,
          point.nanoseconds_per_token(), point.timing.calls, point.workspace_size,
          input_.dtype.empty() ? "bf16" : input_.dtype, or_null(input_.hidden),
          json_string(backend.name), json_string(backend.isa), or_null(backend.threads),
          json_string(backend.device_name)));
    }
    fmt::print("[\n  {}\n]\n", joined(objects, ",\n  "));
  }

  ConfigOptions config_;
  RandomInput input_;
  std::vector<int64_t> tokens_;
  double seconds_ = 0.5;
  bool json_ = false;
  int64_t rows_ = 0;
  std::string rows_text_;
};

}  // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<Bench>(); }

}  // namespace moe_router::cli
