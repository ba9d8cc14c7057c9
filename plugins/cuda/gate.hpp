// A prepared gate. All of it but the destructor needs the router's context to be current.
#pragma once

#include <optional>

#include "gpu/select/selector.hpp"
#include "matmul.hpp"
#include "queue.hpp"

namespace moe_router::cuda {

// cuBLASLt takes operands of one type only. Hidden states of the weight's type are multiplied as
// they are, and otherwise both sides are widened to f32 in the workspace.
class Gate {
 public:
  static constexpr kit::Served kServes{MOER_USE_HIDDEN_STATES};

  // Runs each product once, so that what can fail fails here and its kernels are loaded.
  Gate(const Context& context, const Queue& queue, const moer_gate_args& args);

  void refresh(const Queue& queue, const moer_gate_args& args) const;

  [[nodiscard]] kit::WorkspaceNeed workspace(int64_t max_tokens) const;

  [[nodiscard]] int64_t rows_per_job() const { return max_rows_; }

  // Queues the product for the job's rows, and points the job at its result.
  void project(const Queue& queue, const moer_route_args& args, simt::SelectJob& job) const;

 private:
  // Offsets in a workspace, which starts with cuBLASLt's scratch.
  struct Regions {
    uint64_t logits, hidden, weight, end;
  };

  [[nodiscard]] Regions regions(int64_t tokens) const;
  [[nodiscard]] bool reads_in_place(const moer_tensor& hidden) const;
  void warm_up(const Context& context, cudaStream_t stream) const;

  moer_dtype dtype_;
  int64_t experts_;  // these two are padded with zeros, to align the rows
  int64_t width_;
  int64_t max_rows_;
  Matmul own_type_;
  std::optional<Matmul> widened_;  // absent for an f32 weight
  std::shared_ptr<void> weight_;
  std::shared_ptr<void> bias_;
};

}  // namespace moe_router::cuda
