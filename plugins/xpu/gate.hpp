// The gate: f32 products and sums from operands of any float type, in an order that depends on
// neither the batch nor the row.
#pragma once

#include "gpu/gate/repack.hpp"
#include "gpu/select/selector.hpp"
#include "memory.hpp"

namespace moe_router::xpu {

// A work-group makes a tile of logits. Its items share out H, so even one row keeps a GPU busy.
struct ProjectKernel {
  static constexpr int kTile = 4;
  static constexpr int kItems = 128;
  static constexpr int kSums = kTile * kTile;

  kit::View hidden, weight, logits;  // the last two have whole tiles of experts
  int64_t rows;
  int32_t hidden_size;
  sycl::local_accessor<float> partials;  // kSums by kItems

  void operator()(sycl::nd_item<2> item) const {
    const auto first_row = static_cast<int64_t>(item.get_group(0)) * kTile;
    const auto first_expert = static_cast<int64_t>(item.get_group(1)) * kTile;
    const auto own = static_cast<int>(item.get_local_id(1));
    float sums[kSums] = {};
    for (int h = own; h < hidden_size; h += kItems) {
      float states[kTile];
      float weights[kTile];
      MOER_UNROLL
      for (int i = 0; i < kTile; ++i) {
        states[i] = hidden.number(simt::smaller(first_row + i, rows - 1), h);
        weights[i] = weight.number(first_expert + i, h);
      }
      MOER_UNROLL
      for (int i = 0; i < kSums; ++i) {
        sums[i] = sycl::fma(states[i / kTile], weights[i % kTile], sums[i]);
      }
    }
    MOER_UNROLL
    for (int i = 0; i < kSums; ++i) partials[own * kSums + i] = sums[i];
    sycl::group_barrier(item.get_group());

    const int64_t row = first_row + own / kTile;
    if (own >= kSums || row >= rows) return;
    float total = 0.0F;
    for (int other = 0; other < kItems; ++other) total += partials[other * kSums + own];
    logits.row<float>(row)[first_expert + own % kTile] = total;
  }
};

class Gate {
 public:
  static constexpr kit::Served kServes{MOER_USE_HIDDEN_STATES};

  // `own_queue` is the router's. Making one row there compiles the kernel now.
  Gate(Memory& memory, sycl::queue& own_queue, const moer_gate_args& args)
      : dtype_(args.gate_weight->dtype),
        experts_(kit::round_up(args.gate_weight->shape[0], ProjectKernel::kTile)),
        hidden_size_(args.gate_weight->shape[1]),
        weight_(memory.buffer(experts_ * hidden_size_ * kit::size_of(dtype_))),
        bias_(args.gate_bias != nullptr ? memory.buffer(experts_ * sizeof(float)) : nullptr) {
    const std::shared_ptr<void> logits = memory.buffer(experts_ * sizeof(float));
    multiply(own_queue, weight(), 1, {logits.get(), experts_, MOER_F32});
    own_queue.wait_and_throw();
  }

  template <simt::QueueLike Queue>
  void refresh(const Queue& queue, const moer_gate_args& args) const {
    simt::repack(queue, simt::matrix_of(*args.gate_weight), {weight(), experts_, hidden_size_});
    if (!bias_) return;
    simt::repack(queue, simt::matrix_of(*args.gate_bias),
                 {{bias_.get(), 1, MOER_F32}, experts_, 1});
  }

  // 16 MiB of logits.
  [[nodiscard]] int64_t rows_per_job() const { return (4 << 20) / experts_; }

  [[nodiscard]] kit::WorkspaceNeed workspace(int64_t max_tokens) const {
    return {sizeof(float) * std::min(max_tokens, rows_per_job()) * experts_, 64};
  }

  // Queues the product for the job's rows, and points the job at its result.
  void project(sycl::queue& queue, const moer_route_args& args, simt::SelectJob& job) const {
    job.batch.logits = {args.workspace, experts_, MOER_F32};
    job.gate_bias = static_cast<const float*>(bias_.get());
    multiply(queue, simt::rows_from(kit::view_of(args.hidden_states), job.first_row), job.rows,
             job.batch.logits);
  }

 private:
  [[nodiscard]] kit::View weight() const { return {weight_.get(), hidden_size_, dtype_}; }

  void multiply(sycl::queue& queue, const kit::View& hidden, int64_t rows,
                const kit::View& logits) const {
    using Kernel = ProjectKernel;
    const sycl::range<2> items(kit::divide_up(rows, Kernel::kTile),
                               experts_ / Kernel::kTile * Kernel::kItems);
    submit(queue, [&](sycl::handler& handler) {
      const sycl::local_accessor<float> partials(Kernel::kSums * Kernel::kItems, handler);
      handler.parallel_for(
          sycl::nd_range<2>(items, {1, Kernel::kItems}),
          Kernel{hidden, weight(), logits, rows, static_cast<int32_t>(hidden_size_), partials});
    });
  }

  moer_dtype dtype_;
  int64_t experts_;  // padded with zeros to whole tiles
  int64_t hidden_size_;
  std::shared_ptr<void> weight_;
  std::shared_ptr<void> bias_;
};

}  // namespace moe_router::xpu
