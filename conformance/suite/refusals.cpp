#include "suite/refusals.hpp"

#include <fmt/format.h>

#include "moe_router/kit/backend.hpp"

namespace moe_router::conformance {
namespace {

// A struct as a later release would pass it.
template <class Struct>
struct Longer {
  Longer(const Struct& today, uint64_t value) : known(today), added(value) {
    known.struct_size = sizeof(*this);
  }
  Struct known;
  uint64_t added;
};

class Checks {
 public:
  Checks(const moer_plugin& plugin, const DeviceChoice& device, const Case& test)
      : plugin_(plugin), device_(device), test_(test) {}

  RefusalReport run() {
    check_uses();
    DeviceChoice odd = device_;
    odd.options.emplace_back("no_such_option", "1");
    must_refuse("an unknown backend option", [&] {
      probe_backend(plugin_, odd);
      create_backend(plugin_, odd, test_.routing, 0);
    });
    check_growth("moer_routing", test_.routing, [&](const moer_routing& routing) {
      create_backend(plugin_, device_, routing, 0);
    });
    check_route_args();
    return report_;
  }

 private:
  void check_uses() {
    const moer_uses served = probe_backend(plugin_, device_);
    for (moer_uses use = 1; use != 0; use <<= 1) {
      const bool is_sample = (use & kit::kAllUses) != 0 || use >> 63 != 0;
      if (!is_sample || (use & served) != 0) continue;
      must_refuse(fmt::format("uses {:#x}, which probe does not declare", use),
                  [&] { create_backend(plugin_, device_, test_.routing, use); });
    }
  }

  void check_route_args() {
    const Target target =
        backend_target(plugin_, create_backend(plugin_, device_, test_.routing, 0), nullptr);
    const Call call(test_, target);
    check_growth("moer_route_args", call.args(), target.route, [&] {
      if (call.outputs() != test_.out) fail("wrote outputs in a call that it refused");
    });
    if (target.synchronize) target.synchronize();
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
  const Case& test_;
  RefusalReport report_;
};

}  // namespace

RefusalReport check_refusals(const moer_plugin& plugin, const DeviceChoice& device,
                             const Case& test) {
  return Checks(plugin, device, test).run();
}

}  // namespace moe_router::conformance
