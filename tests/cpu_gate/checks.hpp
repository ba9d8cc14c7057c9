// What every CPU gate must do, and the means to test one.
#pragma once

#include <filesystem>
#include <optional>

#include "support/subject.hpp"

namespace moe_router::test {

using conformance::Case;

// With one worker there is no pool. Tasks otherwise run on two real threads, which between them
// take every worker index, in flush-to-zero mode and rounding upwards.
conformance::Target with_workers(conformance::Target target, int workers);

// A CPU plugin, with the kind of gate that its cases are to take.
struct CpuPlugin : Subject {
  explicit CpuPlugin(const std::filesystem::path& path, conformance::BackendOptions given = {})
      : Subject{open_plugin(path), std::move(given)} {}

  [[nodiscard]] conformance::Target target(const Case& test, int workers = 1) const;
  // The case with this plugin's kind of gate.
  [[nodiscard]] Case adapted(Case test) const;
  // Routes the case, requires the reference's verdict, and returns the logits.
  conformance::Tensor route(const Case& given, int workers = 1) const;  // NOLINT(*-nodiscard)
  // Why the probe declines, or nothing.
  [[nodiscard]] std::string declines(bool automatic = false) const;
  [[nodiscard]] moer_backend_info info() const;

  bool in_place = false;
  bool exact_gate = false;
  std::optional<moer_uses> named_uses;  // for `declines` and `info`
};

std::filesystem::path shipped_plugin(const std::string& name);

struct Shape {
  int64_t tokens, experts, hidden_size;
  moer_dtype hidden = MOER_BF16, weight = MOER_BF16;
  int64_t gap = 0;  // between rows; with one, there is also a gate bias
};

// Normal random numbers through a softmax router that emits its logits.
Case gate_case(const Shape& shape);

// The workspace that the call asks for at this many tokens.
uint64_t workspace_size(const conformance::Call& call, const conformance::Target& target,
                        int64_t tokens);

void check_seeded_cases(const CpuPlugin& plugin, int cases);
void check_every_mix_of_types(const CpuPlugin& plugin);
void check_every_way_to_share_the_work(const CpuPlugin& plugin);
void check_that_rows_stay_apart(const CpuPlugin& plugin);
void check_that_f32_is_not_narrowed(const CpuPlugin& plugin);
void check_the_gate_alone(const CpuPlugin& plugin);
void check_workspace_is_bounded(const CpuPlugin& plugin);

}  // namespace moe_router::test
