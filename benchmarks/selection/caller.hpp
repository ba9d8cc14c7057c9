// A router with its buffers, called through the public C API as an engine would.
#pragma once

#include <filesystem>

#include "inputs.hpp"
#include "moe_router/router.hpp"

namespace moe_router::bench {

struct Setup {
  int threads = 1;
  bool serving = false;  // placement with replicas, a padding mask, a shared expert, load counts
};

class Caller {
 public:
  Caller(const std::filesystem::path& config, const Inputs& inputs, int64_t tokens,
         Setup setup = {});
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  // Routes the next batch of the pool.
  void operator()() {
    logits_.data = const_cast<void*>(inputs_.row(rotation_.next()));
    if (moer_route(router_.get(), &args_, nullptr) != MOER_OK) router_.route(args_);  // throws why
  }

  [[nodiscard]] const Router& router() const { return router_; }
  [[nodiscard]] const std::vector<int32_t>& ids() const { return ids_; }
  [[nodiscard]] const std::vector<float>& weights() const { return weights_; }

 private:
  void add_serving_tensors(int64_t tokens);

  const Inputs& inputs_;
  Rotation rotation_;
  Router router_;
  DeviceBuffer workspace_;
  std::vector<int32_t> ids_, placement_, replica_count_, load_;
  std::vector<float> weights_;
  std::vector<uint8_t> mask_;
  moer_tensor logits_{}, bias_{}, ids_tensor_{}, weights_tensor_{};
  moer_tensor placement_tensor_{}, replica_count_tensor_{}, load_tensor_{}, mask_tensor_{};
  moer_route_args args_ = sized<moer_route_args>();
};

}  // namespace moe_router::bench
