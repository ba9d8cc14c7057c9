#include <fmt/format.h>

#include "checks/call.hpp"
#include "config_options.hpp"
#include "describe.hpp"
#include "dispatch.hpp"
#include "layer_input.hpp"
#include "output.hpp"
#include "random_input.hpp"
#include "show_routes.hpp"
#include "suite/host_target.hpp"
#include "text/text.hpp"
#include "timing.hpp"
#include "token_input.hpp"

namespace moe_router::cli {
namespace {

constexpr double kTimingSeconds = 0.05;

class Route final : public Command {
  Options options() override {
    Options own{text("INPUT", "PATH", "A safetensors file with logits, or hidden_states and a gate",
                     input_),
                text("-o,--output", "OUT",
                     "Write ids, weights and the extras to this safetensors file, or with - to "
                     "standard output",
                     output_),
                list("--emit", "NAME,...", "Extra outputs: " + joined(extra_output_names()),
                     [this](const std::string& name) {
                       index_of_choice("--emit", name, extra_output_names());
                       request_.extras.push_back(name);
                     }),
                type_option("--ids-dtype", "The type of ids: i32 (the default) or i64",
                            request_.ids_dtype, {MOER_I32, MOER_I64}),
                integer("--random", "T", "Make an input of T tokens, in the place of INPUT",
                        random_tokens_, 0, kMaxRandomTokens)};
    add_with(own, "--random", random_.options());
    own.push_back(
        flag("--plan", "Also sort the slots by expert, and show or save that plan", plans_));
    add_with(own, "--plan", plan_options(plan_));
    return config_.options(true, own);
  }

  [[nodiscard]] bool is_random() const { return random_tokens_ >= 0; }

  void check_plan_size(const moer_routing& routing, int64_t tokens) const {
    if (!plans_) return;
    const int64_t slots = checks::count_slots(tokens, kit::extent(kit::Dim::kSlots, routing));
    checks::checked_plan_rows(slots, checks::plan_experts(routing, plan_), plan_);
  }

  [[nodiscard]] Case gather_inputs(const Config& config) {
    const moer_routing routing = config.routing();
    if (is_random()) {
      check_plan_size(routing, random_tokens_);
      return random_.make(config, random_tokens_);
    }
    const StoredTensors inputs = with_layer_tensors(config, open_inputs(file_.emplace(input_)));
    check_plan_size(routing, check_inputs(routing, inputs));
    return case_of(routing, inputs);
  }

  void run() override {
    if (input_.empty() != is_random()) throw WrongCall("route takes either INPUT or --random T");
    const Output output(output_);
    for (const std::string& path : {input_, config_.path}) output.protect(path);
    for (const std::string& path : config_.more_paths) output.protect(path);
    Config config = config_.load();
    output.protect_files_of(config);
    Case batch = gather_inputs(config);
    add_outputs(batch, request_);
    fit_to_call(config, batch.uses() | (plans_ ? MOER_USE_PLAN : 0));
    const Router router(config);
    output.protect_loaded_libraries();
    const conformance::Target target = conformance::host_target(router);
    const conformance::Call call(std::move(batch), target);
    moer_route_args args = call.args();
    std::optional<TokenInput> tokens;
    if (file_) tokens.emplace(router, *file_, args);
    router.route(args);
    conformance::Outputs routes = call.outputs();
    conformance::Plan plan = plans_ ? plan_of(router, target, routes["ids"]) : conformance::Plan();
    if (output_.empty()) {
      show(router, call.test(), args, routes, plan);
    } else {
      Tensors tensors = for_file(std::move(routes));
      tensors.merge(for_file(std::move(plan)));
      output.write(tensors);
    }
  }

  [[nodiscard]] conformance::Plan plan_of(const Router& router, const conformance::Target& target,
                                          const conformance::Tensor& ids) const {
    const conformance::CallOf call(conformance::plan_case(router.routing(), ids, plan_), target);
    call.run();
    return call.outputs();
  }

  void show(const Router& router, const Case& batch, const moer_route_args& args,
            const conformance::Outputs& routes, const conformance::Plan& plan) const {
    const int64_t tokens = batch.tokens();
    print_heading(router);
    fmt::print("Input    {} {}token{}, {}\n", tokens, is_random() ? "random " : "",
               tokens == 1 ? "" : "s", describe_rows(batch));
    if (tokens == 0) return;
    show_routes(router.routing(), routes);
    if (plans_) show_plan(plan_.block_size, plan);
    const auto again = calls_on(router, [&] { router.route(args); });
    const double microseconds = time_in_turns({again}, schedule_of(kTimingSeconds))[0].microseconds;
    fmt::print(
        "\nTime     {} ns per token, {} us per route call (the median of this batch, repeated)\n",
        rounded(microseconds * 1e3 / static_cast<double>(tokens)), rounded(microseconds));
  }

  ConfigOptions config_;
  std::string input_;
  std::optional<checkpoint::SafetensorsFile> file_;
  std::string output_;
  OutputRequest request_;
  int64_t random_tokens_ = -1;
  RandomInput random_;
  bool plans_ = false;
  conformance::PlanSettings plan_;
};

}  // namespace

std::unique_ptr<Command> route_command() { return std::make_unique<Route>(); }

}  // namespace moe_router::cli
