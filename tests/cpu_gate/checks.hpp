// What every CPU gate must do, and the means to test one.
#pragma once

#include <filesystem>

#include "driver/plugin_target.hpp"

namespace moe_router::test {

using conformance::Case;

// A plugin with its options.
struct Subject {
  explicit Subject(const std::filesystem::path& path, conformance::BackendOptions given = {});

  // With one worker there is no pool. Tasks otherwise run on two real threads, which between them
  // take every worker index, in flush-to-zero mode and rounding upwards.
  [[nodiscard]] conformance::Target target(const Case& test, int workers = 1) const;
  // Routes the case, requires the reference's verdict, and returns the logits.
  conformance::Tensor route(const Case& test, int workers = 1) const;  // NOLINT(*-nodiscard)
  // Why the plugin declines, or nothing.
  [[nodiscard]] std::string refusal(bool automatic = false) const;
  [[nodiscard]] moer_backend_info info() const;

  const moer_plugin* plugin;
  conformance::BackendOptions options;
};

std::filesystem::path shipped_plugin(const std::string& name);

struct Shape {
  int64_t tokens, experts, hidden_size;
  moer_dtype hidden = MOER_BF16, weight = MOER_BF16;
  int64_t gap = 0;  // between rows; with one, there is also a gate bias
};

// Normal random numbers through a softmax router that emits its logits.
Case gate_case(const Shape& shape);

void check_seeded_cases(const Subject& subject, int cases);
void check_every_mix_of_types(const Subject& subject);
void check_every_way_to_share_the_work(const Subject& subject);
void check_that_rows_stay_apart(const Subject& subject);
void check_that_f32_is_not_narrowed(const Subject& subject);
void check_workspace_is_bounded(const Subject& subject);

}  // namespace moe_router::test
