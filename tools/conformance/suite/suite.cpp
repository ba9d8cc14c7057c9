#include "suite/suite.hpp"

#include "suite/child.hpp"

namespace moe_router::conformance {
namespace {

constexpr size_t kMaxFailures = 3;

struct Suite {
  Config& config;  // each child changes only its own copy
  std::chrono::seconds patience;
};

// Adds cases to the report until one fails. Returns whether the backend hung.
bool run_child(const Suite& suite, Seeds seeds, Report& report,
               const std::function<void()>& on_case) {
  Child child([&](const Tell& tell) { run_trials(suite.config, seeds, tell); });
  std::string description;
  for (uint64_t done = 0; done < seeds.count;) {
    const auto [news, text] = child.next(suite.patience);
    const Finding finding{text, description, {seeds.first + done, 1}};
    switch (news) {
      case News::kBackend: report.backend = text; continue;
      case News::kServed: report.served = text; continue;
      case News::kCase: description = text; continue;
      case News::kRefusals: report.refusal_checks = std::stoi(text); continue;
      case News::kUnusable:
        if (report.backend.empty()) throw Error(MOER_UNAVAILABLE, text);
        [[fallthrough]];
      case News::kWrong: report.failures.push_back(finding); return child.hung();
      case News::kRefused:
        ++report.refused;
        if (!report.first_refused) report.first_refused = finding;
        break;
      case News::kRight:
        ++report.right;
        if (!report.first_inexact) report.first_inexact = finding;
        break;
      case News::kIdentical:
        ++report.right;
        ++report.identical;
        break;
    }
    ++done;
    description.clear();
    on_case();
  }
  return false;
}

bool fails_alone(const Suite& suite, Seeds seeds, const std::string& backend) {
  Report report;
  report.backend = backend;
  run_child(suite, seeds, report, [] {});
  return !report.failures.empty();
}

}  // namespace

Report run_suite(Config config, Seeds seeds, std::chrono::seconds patience,
                 const std::function<void(uint64_t)>& progress) {
  const Suite suite{config, patience};
  Report report;
  const auto done = [&] { return report.ran() + report.refused; };
  while (done() < seeds.count && report.failures.size() < kMaxFailures) {
    const Seeds rest{seeds.first + done(), seeds.count - done()};
    const size_t failed_before = report.failures.size();
    const bool hung = run_child(suite, rest, report, [&] { progress(done()); });
    if (report.failures.size() == failed_before) break;
    // A fault may need the state that earlier cases left.
    Seeds& repeat = report.failures.back().repeat;
    if (repeat.first != rest.first && (hung || !fails_alone(suite, repeat, report.backend))) {
      repeat = {rest.first, repeat.first - rest.first + 1};
    }
    if (hung) break;
  }
  return report;
}

}  // namespace moe_router::conformance
