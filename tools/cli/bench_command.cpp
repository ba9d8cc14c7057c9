#include <fmt/format.h>

#include <algorithm>

#include "cases/typical.hpp"
#include "config_options.hpp"
#include "describe.hpp"
#include "dispatch.hpp"
#include "driver/rotation.hpp"
#include "moe_router/kit/sizes.hpp"
#include "progress.hpp"
#include "random_experts.hpp"
#include "random_input.hpp"
#include "suite/host_target.hpp"
#include "text/json.hpp"
#include "text/text.hpp"
#include "timing.hpp"

namespace moe_router::cli {
namespace {

constexpr std::array kStageParts{"plan", "permute", "combine", "stage"};

struct Point {
  int64_t tokens;
  conformance::Timing timing;
  uint64_t workspace_size;
  std::vector<conformance::Timing> stage;         // for each of kStageParts, with --stage
  std::optional<conformance::Timing> layer = {};  // route and experts, with --experts
  uint64_t experts_workspace_size = 0;

  [[nodiscard]] double nanoseconds_per_token() const {
    return timing.microseconds * 1e3 / static_cast<double>(tokens);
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
    add_with(own, "--hidden",
             {flag("--in-place", "Read the gate's weight in place, not prepared", in_place_)});
    own.push_back(integer("--stage", "H",
                          "Also time plan, permute and combine, on rows of this width",
                          stage_width_, 1, MOER_MAX_HIDDEN_SIZE));
    add_with(own, "--stage", plan_options(plan_));
    experts_.add_to(own);
    own.push_back(flag("--json", "Print JSON", json_));
    return config_.options(true, own);
  }

  void take_seconds(const std::string& value) {
    seconds_ = number_of<double>(value).value_or(0);
    if (!(seconds_ > 0 && seconds_ <= 3600)) {
      throw WrongCall("--seconds is " + in_quotes(value) +
                      ", wanted a number above 0, at most 3600");
    }
  }

  void run() override {
    if (tokens_.empty()) tokens_ = {1, 64, 4096};
    Config config = config_.load();
    Case pool = make_pool(config);
    constexpr moer_uses kDispatch = MOER_USE_PLAN | MOER_USE_PERMUTE | MOER_USE_COMBINE;
    fit_to_call(config, pool.uses() | (stage_width_ != 0 ? kDispatch : 0) |
                            (has_experts() ? MOER_USE_EXPERTS : 0));
    const Router router(config);
    const std::vector<Point> points = measure(router, std::move(pool));
    if (json_) {
      print_json(backend_facts(router), points);
    } else {
      print_heading(router);
      print_table(points);
      if (stage_width_ != 0) print_stage(points);
      if (has_experts()) print_layer(router.routing(), points);
    }
  }

  [[nodiscard]] bool has_experts() const { return experts_.intermediate_size != 0; }

  Case make_pool(const Config& config) {
    for (const int64_t tokens : tokens_) {
      rows_ = std::max(rows_, kit::round_up(conformance::kPoolRows, tokens));
    }
    Case pool = input_.make(config, rows_);
    if (in_place_) pool.gate_form = conformance::GateForm::kInPlace;
    add_outputs(pool, {});
    rows_text_ = describe_rows(pool);
    return pool;
  }

  [[nodiscard]] std::vector<Point> measure(const Router& router, Case pool) const {
    Progress progress;
    const conformance::Target target = conformance::host_target(router);
    const conformance::Call call(std::move(pool), target);
    std::optional<RandomExperts> experts;
    if (has_experts()) {
      experts.emplace(router, experts_,
                      conformance::Rotation(call.args(), std::ranges::max(tokens_)).next());
    }
    std::vector<Point> points;
    for (const int64_t tokens : tokens_) {
      conformance::Schedule schedule = schedule_of(seconds_);
      schedule.progress = [&](double share) {
        progress.show(fmt::format("Timing T = {} ({} of {}): {}%", tokens, points.size() + 1,
                                  tokens_.size(), static_cast<int>(share * 10) * 10));
      };
      conformance::Rotation rotation(call.args(), tokens);
      const std::vector<conformance::Timing> timings =
          time_calls(router, target, rotation, schedule);
      const uint64_t workspace_size =
          router.workspace(tokens, call.args().gate, nullptr, call.args().gate_weight).size;
      points.push_back({tokens, timings[0], workspace_size, {timings.begin() + 1, timings.end()}});
      if (!experts) continue;
      // Each call routes new tokens, so that it reads other experts than the last.
      const auto layer = [&] {
        const moer_route_args& routed = rotation.next();
        router.route(routed);
        experts->run(routed);
      };
      points.back().layer = time_in_turns({calls_on(router, layer)}, schedule)[0];
      points.back().experts_workspace_size = experts->workspace_size(rotation.next());
    }
    return points;
  }

  // Route, and with --stage each of kStageParts.
  [[nodiscard]] std::vector<conformance::Timing> time_calls(
      const Router& router, const conformance::Target& target, conformance::Rotation& rotation,
      const conformance::Schedule& schedule) const {
    const auto route = [&] { router.route(rotation.next()); };
    if (stage_width_ == 0) return time_in_turns({calls_on(router, route)}, schedule);

    const moer_route_args& routed = rotation.next();
    router.route(routed);
    conformance::Random random(0);
    const Stage stage(target, router.routing(), routed, plan_,
                      normal(random, conformance::Tensor::matrix(input_.dtype, routed.ids->shape[0],
                                                                 stage_width_)));
    const auto whole = [&] {
      route();
      stage.plan();
      stage.permute();
      stage.combine();
    };
    return time_in_turns({calls_on(router, route), calls_on(router, [&] { stage.plan(); }),
                          calls_on(router, [&] { stage.permute(); }),
                          calls_on(router, [&] { stage.combine(); }), calls_on(router, whole)},
                         schedule);
  }

  void print_table(const std::vector<Point>& points) const {
    constexpr std::string_view kRow = "{:>8}  {:>12}  {:>12}  {:>12}  {:>15}\n";
    fmt::print("Input    {}, rotating through {} rows\n\n", rows_text_, rows_);
    fmt::print(kRow, "tokens", "us per call", "fastest", "ns per token", "workspace bytes");
    for (const Point& point : points) {
      fmt::print(kRow, point.tokens, rounded(point.timing.microseconds),
                 rounded(point.timing.fastest_microseconds), rounded(point.nanoseconds_per_token()),
                 point.workspace_size);
    }
  }

  void print_stage(const std::vector<Point>& points) const {
    constexpr std::string_view kRow = "{:>8}  {:>10}  {:>10}  {:>10}  {:>10}  {:>11}\n";
    fmt::print("\nStage    {} rows of width {}, in blocks of {}; us per call\n\n",
               kit::dtype_row(input_.dtype).name, stage_width_, plan_.block_size);
    fmt::print(kRow, "tokens", "route", "plan", "permute", "combine", "whole stage");
    for (const Point& point : points) {
      const auto part = [&](size_t i) { return rounded(point.stage[i].microseconds); };
      fmt::print(kRow, point.tokens, rounded(point.timing.microseconds), part(0), part(1), part(2),
                 part(3));
    }
  }

  void print_layer(const moer_routing& routing, const std::vector<Point>& points) const {
    constexpr std::string_view kRow = "{:>8}  {:>12}  {:>12}  {:>12}  {:>15}\n";
    fmt::print("\nLayer    route, then {} experts of intermediate size {}\n\n",
               experts_.format->name, experts_.intermediate_size);
    fmt::print(kRow, "tokens", "us per call", "fastest", "GFLOP/s", "workspace bytes");
    const int64_t per_token =
        6 * input_.hidden * experts_.intermediate_size * kit::extent(kit::Dim::kSlots, routing);
    for (const Point& point : points) {
      const conformance::Timing& layer = point.layer.value();
      const double operations = static_cast<double>(per_token) * static_cast<double>(point.tokens);
      fmt::print(kRow, point.tokens, rounded(layer.microseconds),
                 rounded(layer.fastest_microseconds),
                 rounded(operations / layer.microseconds / 1e3), point.experts_workspace_size);
    }
  }

  void print_json(const BackendFacts& backend, const std::vector<Point>& points) const {
    const auto or_null = [](int64_t count) { return count == 0 ? Json() : Json(count); };
    Json list = Json::array();
    for (const Point& point : points) {
      list.push_back({{"tokens", point.tokens},
                      {"microseconds", point.timing.microseconds},
                      {"fastest_microseconds", point.timing.fastest_microseconds},
                      {"nanoseconds_per_token", point.nanoseconds_per_token()},
                      {"calls", point.timing.calls},
                      {"workspace_bytes", point.workspace_size},
                      {"dtype", kit::dtype_row(input_.dtype).name},
                      {"hidden", or_null(input_.hidden)},
                      {"backend", backend.name},
                      {"isa", backend.isa},
                      {"threads", or_null(backend.threads)},
                      {"device_name", backend.device_name}});
      for (size_t i = 0; i < point.stage.size(); ++i) {
        list.back()[std::string(kStageParts[i]) + "_microseconds"] = point.stage[i].microseconds;
      }
      if (!point.layer) continue;
      list.back()["layer_microseconds"] = point.layer->microseconds;
      list.back()["experts_workspace_bytes"] = point.experts_workspace_size;
      list.back()["weights"] = experts_.format->name;
    }
    fmt::print("{}\n", json_text(list));
  }

  ConfigOptions config_;
  RandomInput input_;
  std::vector<int64_t> tokens_;
  double seconds_ = 0.5;
  bool in_place_ = false;
  int64_t stage_width_ = 0;
  conformance::PlanSettings plan_;
  ExpertsOptions experts_;
  bool json_ = false;
  int64_t rows_ = 0;
  std::string rows_text_;
};

}  // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<Bench>(); }

}  // namespace moe_router::cli
