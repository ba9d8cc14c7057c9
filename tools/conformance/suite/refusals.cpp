#include "suite/refusals.hpp"

#include <fmt/format.h>

#include "cases/generate.hpp"

namespace moe_router::conformance {
namespace {

// A struct as a far later release would pass it. A backend on newer headers than ours knows the
// fields that come next, and would take the value for a pointer.
template <class Struct>
struct Longer {
  Longer(const Struct& today, uint64_t value) : known(today), added(value) {
    known.struct_size = sizeof(*this);
  }
  Struct known;
  std::array<uint64_t, 128> between{};
  uint64_t added;
};

moer_routing routing_that_needs(moer_settings addition) {
  for (uint64_t seed = 0;; ++seed) {
    const moer_routing routing = routing_of(seed, MOER_SETTINGS_1_0 | addition);
    if ((kit::settings_of(routing) & addition) != 0) return routing;
  }
}

class Checks {
 public:
  Checks(const moer_plugin& plugin, const DeviceChoice& device, const moer_routing& routing)
      : plugin_(plugin),
        device_(device),
        routing_(routing),
        served_(probe_backend(plugin, device)) {}

  RefusalReport run() {
    DeviceChoice odd = device_;
    odd.options.emplace_back("no_such_option", "1");
    must_refuse("an unknown backend option", [&] {
      probe_backend(plugin_, odd);
      create_backend(plugin_, odd, routing_, 0);
    });
    check_growth("moer_routing", routing_, [&](const moer_routing& routing) {
      create_backend(plugin_, device_, routing, 0);
    });
    check_undeclared();
    const CaseOptions small{.max_logits = 1000, .routing = routing_, .tokens = 3};
    kit::for_each_operation([&]<class Args>(const Args& /*blank*/) {
      if (allows<Args>(served_.uses)) check_args(draw_filled_case<Args>(1, small));
    });
    return report_;
  }

 private:
  // A backend written for ABI 1.0 may not know the additions, so the host keeps them from it.
  void check_undeclared() {
    const kit::Served known = served_.settings != 0 ? kit::kKnown : kit::Served{kit::kAllUses};
    for (moer_uses use = 1; use != 0; use <<= 1) {
      const bool is_sample = (use & known.uses) != 0 || use >> 63 != 0;
      if (!is_sample || (use & served_.uses) != 0) continue;
      must_refuse(fmt::format("uses {:#x}, which probe does not declare", use),
                  [&] { create_backend(plugin_, device_, routing_, use); });
    }
    const moer_settings lacking = known.settings & ~(served_.settings | MOER_SETTINGS_1_0);
    for (moer_settings bit = 1; bit != 0; bit <<= 1) {
      if ((bit & lacking) == 0) continue;
      for (const std::string& name : kit::names_of_settings(bit)) {
        must_refuse(name + ", which probe does not declare", [&] { create_with(bit); });
      }
    }
  }

  void create_with(moer_settings addition) const {
    DeviceChoice device = device_;
    device.exact_gate = addition == MOER_SETTING_EXACT_GATE;
    create_backend(plugin_, device, device.exact_gate ? routing_ : routing_that_needs(addition), 0);
  }

  template <class Args>
  void check_args(const CaseOf<Args>& test) {
    if ((test.uses() & ~served_.uses) != 0) return;
    const Target target = backend_target(
        plugin_, create_backend(plugin_, device_, test.routing, test.uses()), nullptr);
    const CallOf<Args> call(test, target);
    const auto check_unwritten = [&] {
      if (call.outputs() != test.out) fail("wrote outputs in a call that it refused");
    };
    if (std::string_view(plugin_.device) != "cpu") {
      check_streams(call.args(), target);
      check_unwritten();
    }
    check_growth(
        kit::Operation<Args>::kArgsName, call.args(), [&](const Args& args) { target.run(args); },
        check_unwritten);
    if (target.synchronize) target.synchronize();
  }

  // Nobody has these kinds: the last that is kept for this project, and the last of all.
  template <class Args>
  void check_streams(Args args, const Target& target) {
    for (const moer_stream_kind kind : {MOER_STREAM_VENDOR - 1, INT32_MAX}) {
      std::array<uint64_t, 64> nothing{};
      const moer_stream stream{sizeof(stream), kind, 0, nothing.data()};
      args.stream = &stream;
      must_refuse(fmt::format("a stream of the unknown kind {:#x} in {}", kind,
                              kit::Operation<Args>::kName),
                  [&] { target.run(args); });
    }
  }

  template <class Struct, class Pass>
  void check_growth(
      const char* name, const Struct& today, Pass pass,
      const std::function<void()>& after_refusal = [] {}) {
    must_refuse(fmt::format("a longer {} with an unknown field set", name),
                [&] { pass(Longer(today, 1).known); });
    after_refusal();
    try {
      pass(Longer(today, 0).known);
    } catch (const Error& failure) {
      fail(fmt::format("refused a longer {} whose unknown field is 0: {}", name, failure.what()));
    }
  }

  void must_refuse(const std::string& what, const std::function<void()>& attempt) {
    ++report_.checks;
    try {
      attempt();
      fail("accepted " + what);
    } catch (const Error& refusal) {
      if (*refusal.what() == '\0') fail("gave no reason for refusing " + what);
    }
  }

  void fail(const std::string& fault) {
    if (report_.fault.empty()) report_.fault = fault;
  }

  const moer_plugin& plugin_;
  const DeviceChoice& device_;
  const moer_routing& routing_;
  kit::Served served_;
  RefusalReport report_;
};

}  // namespace

RefusalReport check_refusals(const moer_plugin& plugin, const DeviceChoice& device,
                             const moer_routing& routing) {
  return Checks(plugin, device, routing).run();
}

}  // namespace moe_router::conformance
