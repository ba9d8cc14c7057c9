#include <fmt/format.h>

#include "checkpoint/safetensors.hpp"
#include "config_options.hpp"
#include "describe.hpp"
#include "layer_input.hpp"
#include "random_input.hpp"
#include "show_routes.hpp"
#include "suite/host_target.hpp"
#include "text/text.hpp"
#include "timing.hpp"

namespace moe_router::cli {
namespace {

constexpr double kTimingSeconds = 0.05;

class Route final : public Command {
  Options options() override {
    Options own{text("INPUT", "PATH", "A safetensors file with logits, or hidden_states and a gate",
                     input_),
                text("-o,--output", "OUT",
                     "Write ids, weights and the extras to this safetensors file", output_),
                list("--emit", "NAME,...", "Extra outputs: " + joined(extra_output_names()),
                     [this](const std::string& name) {
                       check_choice("--emit", name, extra_output_names());
                       request_.extras.push_back(name);
                     }),
                type_option("--ids-dtype", "The type of ids: i32 (the default) or i64",
                            request_.ids_dtype, {MOER_I32, MOER_I64}),
                integer("--random", "T", "Make an input of T tokens, in the place of INPUT",
                        random_tokens_, 0, kMaxRandomTokens)};
    for (Option& option : random_.options()) own.push_back(std::move(option));
    return config_.options(true, own);
  }

  [[nodiscard]] bool is_random() const { return random_tokens_ >= 0; }

  void check_call() const {
    if (input_.empty() != is_random()) throw WrongCall("route takes either INPUT or --random T");
    if (!is_random() && random_.any_given()) {
      throw WrongCall(
          "--hidden, --dtype and --seed go with --random; INPUT brings its own tensors");
    }
    for (const std::string& source : {input_, config_.path}) {
      std::error_code absent;
      if (std::filesystem::equivalent(source, output_, absent)) {
        throw WrongCall("--output would overwrite " + source);
      }
    }
  }

  [[nodiscard]] Case gather_inputs(const Config& config) const {
    if (is_random()) return random_.make(config, random_tokens_);
    const moer_routing routing = config.routing();
    return case_of(routing, with_layer_tensors(config, read_inputs(input_)));
  }

  int run() override {
    check_call();
    Config config = config_.load();
    Case batch = gather_inputs(config);
    add_outputs(batch, request_);
    default_uses(config, batch.uses());
    const Router router(config);
    const conformance::Target target = conformance::host_target(router);
    const conformance::Call call(std::move(batch), target);
    call.run();
    if (output_.empty()) {
      show(router, call);
    } else {
      checkpoint::write_safetensors(output_, for_file(call.outputs()));
    }
    return kExitSuccess;
  }

  void show(const Router& router, const conformance::Call& call) const {
    const int64_t tokens = call.test().tokens();
    print_heading(router);
    fmt::print("Input    {} {}token{}, {}\n", tokens, is_random() ? "random " : "",
               tokens == 1 ? "" : "s", describe_rows(call.test()));
    if (tokens == 0) return;
    show_routes(router.routing(), call.outputs());
    const auto again = calls_on(router, [&] { router.route(call.args()); });
    const double microseconds = time_in_turns({again}, schedule_of(kTimingSeconds))[0].microseconds;
    fmt::print("\nTime     {} ns per token, {} us per call (the median of this batch, repeated)\n",
               rounded(microseconds * 1e3 / static_cast<double>(tokens)), rounded(microseconds));
  }

  ConfigOptions config_;
  std::string input_;
  std::string output_;
  OutputRequest request_;
  int64_t random_tokens_ = -1;
  RandomInput random_;
};

}  // namespace

std::unique_ptr<Command> route_command() { return std::make_unique<Route>(); }

}  // namespace moe_router::cli
