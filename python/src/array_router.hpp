// A router that takes and returns Python's arrays.
#pragma once

#include <vector>

#include "request.hpp"

namespace moe_router::python {

template <class Args>
class Call;

// Every call needs the GIL, which also guards the members.
class ArrayRouter {
 public:
  // find_arrays(array, name) gives the Arrays of a library that the router has not met
  // yet. `device` lends its stream to the creation, and may be NULL.
  ArrayRouter(const Config& config, nb::callable find_arrays, const Arrays* device);

  // Gives the outputs as a tuple. If it may decline, it gives None, having done nothing, for a call
  // that must go through torch's dispatcher.
  nb::object call(const Request& request, bool may_decline);

  // copy(tensor) gives the gate's own copy of each.
  GateCopy prepare_gate(nb::handle weight, nb::handle bias, const nb::callable& copy);
  // Refuses tensors that differ from the gate's in type or shape. Then runs overwrite(copy,
  // tensor) for each, while no call on the CPU reads the copies.
  void refresh_gate(GateCopy& gate, nb::handle weight, nb::handle bias,
                    const nb::callable& overwrite);

  // For each name that a `uses:` list may have, whether calls may use what it stands for.
  [[nodiscard]] nb::dict serves() const;

  // For a router whose device is the CPU: calls then borrow up to this many of a library's threads.
  void borrow_threads(int64_t limit) { thread_limit_ = limit; }

  [[nodiscard]] bool has_host_memory() const {
    return (router_.backend_info().flags & MOER_INFO_HOST_MEMORY) != 0;
  }
  [[nodiscard]] const Router& router() const { return router_; }

 private:
  const Arrays& arrays_of(nb::handle array, const char* name);
  template <class Args>
  nb::object run(const Arrays& arrays, const Call<Args>& call, Args& args) const;
  [[nodiscard]] std::optional<Team> team_for(const Arrays& arrays, double cost) const;
  [[nodiscard]] bool reads_in_place() const;
  void finish(const moer_stream* stream) const;

  Router router_;
  nb::callable find_arrays_;
  int64_t thread_limit_ = 0;  // 0 on any other device
  std::vector<std::shared_ptr<Arrays>> libraries_;
};

}  // namespace moe_router::python
