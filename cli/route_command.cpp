#include <fmt/format.h>

#include "checkpoint/safetensors.hpp"
#include "config_options.hpp"
#include "describe.hpp"
#include "layer_input.hpp"
#include "random_input.hpp"
#include "show_routes.hpp"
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
                {"--ids-dtype", "TYPE", "The type of ids: i32 (the default) or i64",
                 [this](const std::string& value) {
                   check_choice("--ids-dtype", value, {"i32", "i64"});
                   request_.ids_dtype = value == "i64" ? MOER_I64 : MOER_I32;
                 }},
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

  [[nodiscard]] Tensors gather_inputs(const Config& config) const {
    const moer_routing routing = config.routing();
    if (!is_random()) return with_layer_tensors(config, read_inputs(input_));
    Tensors inputs = layer_tensors_for_random(config, random_.hidden != 0);
    random_.fill(inputs, routing, random_tokens_);
    return inputs;
  }

  int run() override {
    check_call();
    Config config = config_.load();
    Tensors inputs = gather_inputs(config);
    const std::string rows = describe_rows(inputs);
    default_uses(config, uses_of(inputs, request_));
    const Router router(config);
    Batch batch(router, std::move(inputs), request_);
    batch.route();
    if (output_.empty()) {
      show(router, batch, rows);
    } else {
      checkpoint::write_safetensors(output_, batch.outputs());
    }
    return kExitSuccess;
  }

  void show(const Router& router, Batch& batch, const std::string& rows) const {
    const int64_t tokens = batch.tokens();
    print_heading(router);
    fmt::print("Input    {} {}token{}, {}\n", tokens, is_random() ? "random " : "",
               tokens == 1 ? "" : "s", rows);
    if (tokens == 0) return;
    show_routes(router.routing(), batch.outputs());
    const double microseconds = time_batch(batch, kTimingSeconds).median_microseconds;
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
