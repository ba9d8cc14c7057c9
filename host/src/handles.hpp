// What the C API's handles hold, and what its functions share.
#pragma once

#include "backend.hpp"
#include "pool.hpp"

struct moer_router {
  moer_router(const moe_router::ResolvedConfig& config, const moe_router::ChosenBackend& chosen);

  std::shared_ptr<const moe_router::Backend> backend;
  moe_router::PoolShare pool;
  std::string description;
};

// The caller's handle. A backend's own moer_gate is another type behind the same opaque name.
struct moer_gate {
  struct Destroy {
    std::shared_ptr<const moe_router::Backend> backend;
    void operator()(moer_gate* gate) const {
      backend->table().destroy_gate(backend->handle(), gate);
    }
  };

  [[nodiscard]] const moe_router::Backend& backend() const {
    return *prepared.get_deleter().backend;
  }

  std::unique_ptr<moer_gate, Destroy> prepared;
  int64_t hidden_size;
  moer_dtype weight_dtype;
  moer_dtype bias_dtype;  // 0 without a bias
};
