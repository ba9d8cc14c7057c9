// A router with its buffers, called through the public C API as an engine would.
#pragma once

#include <filesystem>

#include "driver/rotation.hpp"
#include "suite/host_target.hpp"

namespace moe_router::bench {

// Keys of a config, and their values.
using Settings = std::vector<std::pair<std::string, std::string>>;

struct Setup {
  std::filesystem::path config;
  Settings settings;  // on top of it
  int64_t tokens = 0;
  bool serving = false;  // placement with replicas, a padding mask, a shared expert, load counts

  [[nodiscard]] Setup with(const Settings& more) const;
  [[nodiscard]] Config resolved() const;
};

class Caller {
 public:
  Caller(const Setup& setup, const conformance::Inputs& inputs);
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  // Routes the next batch of the pool.
  void operator()() {
    const moer_route_args& args = rotation_.next();
    if (moer_route(router_.get(), &args, nullptr) != MOER_OK) router_.route(args);  // throws why
  }

  [[nodiscard]] const Router& router() const { return router_; }
  [[nodiscard]] const Setup& setup() const { return setup_; }
  // Its args() hold the whole pool.
  [[nodiscard]] const conformance::Call& call() const { return call_; }

 private:
  Setup setup_;
  Router router_;
  conformance::Target target_;
  conformance::Call call_;
  conformance::Rotation rotation_;
};

}  // namespace moe_router::bench
