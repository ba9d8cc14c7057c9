// The cuda plugin on the simulated device.
#pragma once

#include "device.hpp"
#include "gpu/checks.hpp"

namespace moe_router::test {

using simulated::counts;

inline Subject cuda(const moer_stream* stream = nullptr, conformance::BackendOptions options = {}) {
  return {open_plugin(MOER_SIMULATED_PLUGIN), std::move(options), stream};
}

// By how much the call, whose answer must be right, raises one of the counts.
inline int rise(const std::atomic<int>& count, const conformance::Call& call) {
  const int before = count;
  call.run();
  const int after = count;
  require_identical(call.judge(), call.test());
  return after - before;
}

inline int rise(const std::atomic<int>& count, const Subject& subject, const Case& test) {
  const conformance::Target target = subject.target(test);
  return rise(count, conformance::Call(test, target));
}

}  // namespace moe_router::test
