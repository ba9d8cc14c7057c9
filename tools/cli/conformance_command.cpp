#include <fmt/format.h>

#include <cerrno>

#include "config_options.hpp"
#include "progress.hpp"
#include "suite/suite.hpp"
#include "text/json.hpp"
#include "text/text.hpp"

namespace moe_router::cli {
namespace {

using conformance::Finding;
using conformance::Report;

std::string shell_word(const std::string& word) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyz0123456789_-+=.,:/@";
  if (lower_case(word).find_first_not_of(kPlain) == std::string::npos) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

class Conformance final : public Command {
  Options options() override {
    Options all = config_.options(
        false, {integer("--timeout", "S", "Seconds after which a case counts as hung (default 30)",
                        timeout_, 1, 86400)});
    for (Option& option : all) remember(option);
    constexpr int64_t kMost = int64_t{1} << 62;
    all.push_back(
        integer("--cases", "N", "How many cases to try (default 1000)", cases_, 1, kMost));
    all.push_back(integer("--seed", "N", "The first case (default 1)", seed_, 0, kMost));
    all.push_back(flag("--json", "Print JSON", json_));
    return all;
  }

  // Keeps the option for the command that repeats a case.
  void remember(Option& option) {
    option.take = [this, name = option.name, take = option.take](const std::string& value) {
      take(value);
      repeated_ += (name.starts_with("--") ? " " + name + " " : " ") + shell_word(value);
    };
  }

  void run() override {
    const Report report = run_with_progress();
    json_ ? print_json(report) : print_report(report);
    if (report.is_right()) return;
    std::fflush(stdout);
    throw std::runtime_error(report.failures.empty() ? "no case ran"
                                                     : "the backend does not conform");
  }

  [[nodiscard]] Report run_with_progress() const {
    Progress progress;
    return conformance::run_suite(
        config_.load(), {static_cast<uint64_t>(seed_), static_cast<uint64_t>(cases_)},
        std::chrono::seconds(timeout_),
        [&](uint64_t done) { progress.show(fmt::format("Case {} of {}", done, cases_)); });
  }

  [[nodiscard]] std::string repeat(const Finding& finding) const {
    return fmt::format("{} conformance{} --seed {} --cases {}", shell_word(program_invocation_name),
                       repeated_, finding.repeat.first, finding.repeat.count);
  }

  void print_finding(std::string_view heading, const Finding& finding) const {
    fmt::print("{}: {}\n{}\n  repeat: {}\n\n", heading, printable(finding.what),
               finding.description, printable(repeat(finding)));
  }

  void print_report(const Report& report) const {
    for (const Finding& failure : report.failures) print_finding("FAILED", failure);
    if (report.is_right() && report.first_inexact)
      print_finding("Not bit-identical", *report.first_inexact);
    const auto level = [&](bool reached, uint64_t cases) {
      return fmt::format("{} ({} of {})", reached ? "yes" : "no", cases, report.ran());
    };
    const auto untried = cases_ - report.ran() - report.refused;
    if (!report.backend.empty()) {
      fmt::print("Backend        {}\nServes         {}\n", printable(report.backend),
                 report.served.empty() ? "no optional tensor or setting" : report.served);
    }
    fmt::print("Cases          {} ran, {} refused, {} failed{}\n", report.ran(), report.refused,
               report.failures.size(),
               untried == 0 ? "" : fmt::format("; stopped with {} untried", untried));
    if (report.first_refused)
      fmt::print("First refusal  {}\n", printable(report.first_refused->what));
    fmt::print("Must refuse    {} undeclared or unknown inputs tried\n", report.refusal_checks);
    fmt::print("Right          {}\n", level(report.is_right(), report.right));
    fmt::print("Bit-identical  {}\n", level(report.is_identical(), report.identical));
  }

  void print_json(const Report& report) const {
    Json failures = Json::array();
    for (const Finding& failure : report.failures) {
      failures.push_back(
          {{"reason", failure.what}, {"case", failure.description}, {"repeat", repeat(failure)}});
    }
    fmt::print("{}\n", json_text({{"right", report.is_right()},
                                  {"bit_identical", report.is_identical()},
                                  {"ran", report.ran()},
                                  {"refused", report.refused},
                                  {"failures", failures}}));
  }

  ConfigOptions config_;
  std::string repeated_;
  int64_t timeout_ = 30;
  int64_t cases_ = 1000;
  int64_t seed_ = 1;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> conformance_command() { return std::make_unique<Conformance>(); }

}  // namespace moe_router::cli
