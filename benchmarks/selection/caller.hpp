// A router with its buffers, called through the public C API as an engine would.
#pragma once

#include <filesystem>

#include "driver/rotation.hpp"
#include "suite/host_target.hpp"

namespace moe_router::bench {

struct Setup {
  int threads = 1;
  bool serving = false;  // placement with replicas, a padding mask, a shared expert, load counts
};

class Caller {
 public:
  Caller(const std::filesystem::path& config, const conformance::Inputs& inputs, int64_t tokens,
         Setup setup = {});
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  // Routes the next batch of the pool.
  void operator()() {
    const moer_route_args& args = rotation_.next();
    if (moer_route(router_.get(), &args, nullptr) != MOER_OK) router_.route(args);  // throws why
  }

  [[nodiscard]] const Router& router() const { return router_; }
  // Its args() hold the whole pool.
  [[nodiscard]] const conformance::Call& call() const { return call_; }

 private:
  Router router_;
  conformance::Target target_;
  conformance::Call call_;
  conformance::Rotation rotation_;
};

}  // namespace moe_router::bench
