// Another build of libmoe_router.so, such as a release, loaded beside this one with its own
// plugins.
#pragma once

#include <filesystem>

#include "caller.hpp"

namespace moe_router::bench {

// Makes the calls that `ours` makes, through the other build. It has its own copy of the inputs,
// or it would find the rows that `ours` has just brought into the cache.
class Peer {
 public:
  // Throws unless the two builds give the same bits for the whole pool.
  Peer(const std::filesystem::path& library, const Caller& ours);
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;

  void operator()() { route(rotation_.next()); }

 private:
  void route(const moer_route_args& args) const {
    if (route_(router_.get(), &args, nullptr) != MOER_OK)
      detail::call(route_, router_.get(), &args);  // throws why
  }
  [[nodiscard]] moer_route_args pool_args();

  Caller twin_;    // holds the tensors
  void* library_;  // stays loaded
  decltype(&moer_route) route_;
  std::shared_ptr<moer_router> router_;
  std::vector<std::byte> workspace_;
  moer_route_args pool_;
  conformance::Rotation rotation_;
};

}  // namespace moe_router::bench
