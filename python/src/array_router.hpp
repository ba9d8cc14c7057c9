// A router that takes and returns Python's arrays.
#pragma once

#include <string_view>
#include <tuple>
#include <vector>

#include "arrays.hpp"

namespace moe_router::python {

// In the order of Router.route's parameters. An absent one is None.
enum Input : size_t {
  kLogits,
  kHiddenStates,
  kGateWeight,
  kGateBias,
  kCorrectionBias,
  kExpertScale,
  kForcedIds,
  kTokenIds,
  kTokenToExperts,
  kLogicalToPhysical,
  kReplicaCount,
  kNumValidTokens,
  kPaddingMask,
  kExpertLoad,
  kInputCount
};
using Inputs = std::array<nb::handle, kInputCount>;

struct PreparedGate {
  Gate gate;
  bool requires_grad = false;
};

struct Request {
  Inputs inputs;
  const PreparedGate* gate;
  std::string_view emit;
  bool i64_ids;
};

// Every call needs the GIL, which also guards the members.
class ArrayRouter {
 public:
  // find_arrays(array, name) gives the Arrays of a library that the router has not met yet.
  // `device` lends its stream to the creation, and may be NULL.
  ArrayRouter(const Config& config, nb::callable find_arrays, const Arrays* device);

  // Gives None, having done nothing, if the call must go through torch's dispatcher.
  nb::object try_route(const Request& request);
  nb::tuple route(const Request& request);

  PreparedGate prepare_gate(nb::handle weight, nb::handle bias);
  void refresh_gate(PreparedGate& gate, nb::handle weight, nb::handle bias);

  // For a router whose device is the CPU: calls then borrow up to this many of a library's threads.
  void borrow_threads(int64_t limit) { thread_limit_ = limit; }

  [[nodiscard]] const Router& router() const { return router_; }

 private:
  // For calls that bring a gate_weight: H, the two types, and the stream that orders its uses.
  using SpareKey = std::tuple<int64_t, moer_dtype, moer_dtype, void*>;
  struct SpareGate {
    SpareKey key;
    Gate gate;
  };

  const Arrays& arrays_of(nb::handle array, const char* name);
  const Arrays& arrays_of(const Request& request);
  nb::tuple route(const Arrays& arrays, const Request& request);
  SpareGate take_spare_gate(const Arrays& arrays, const Request& request,
                            const moer_stream* stream);
  void finish(const moer_stream* stream) const;
  void run(const Arrays& arrays, moer_route_args args, int64_t tokens) const;

  Router router_;
  nb::callable find_arrays_;
  int64_t thread_limit_ = 0;  // 0 on any other device
  std::vector<std::shared_ptr<Arrays>> libraries_;
  std::vector<SpareGate> spare_gates_;
};

}  // namespace moe_router::python
