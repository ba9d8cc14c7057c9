#include "gate.hpp"

#include <bit>

namespace moe_router::cuda {
namespace {

constexpr uint64_t kWorkspaceAlignment = 256;

int64_t padded(int64_t count) { return kit::round_up(count, kOperandAlignment / 2); }

// The rows of f32 that fit in `bytes`: a power of two, and no more than keep a large GPU busy.
int64_t rows_within(uint64_t bytes, int64_t columns) {
  const uint64_t rows = std::bit_floor(bytes / (columns * sizeof(float)));
  return static_cast<int64_t>(std::min<uint64_t>(rows, 16384));
}

uint64_t f32_region(int64_t rows, int64_t columns) {
  return kit::round_up(sizeof(float) * rows * columns, kWorkspaceAlignment);
}

}  // namespace

Gate::Gate(const Context& context, const Queue& queue, const moer_gate_args& args)
    : dtype_(args.gate_weight->dtype),
      experts_(padded(args.gate_weight->shape[0])),
      width_(padded(args.gate_weight->shape[1])),
      max_rows_(std::min(rows_within(32 << 20, experts_), rows_within(64 << 20, width_))),
      own_type_(dtype_, experts_, width_, max_rows_),
      weight_(context.buffer(experts_ * width_ * kit::size_of(dtype_))),
      bias_(args.gate_bias != nullptr ? context.buffer(experts_ * sizeof(float)) : nullptr) {
  if (dtype_ != MOER_F32) widened_.emplace(MOER_F32, experts_, width_, max_rows_);
  refresh(queue, args);
  warm_up(context, queue.stream());
}

void Gate::refresh(const Queue& queue, const moer_gate_args& args) const {
  simt::repack(queue, simt::matrix_of(*args.gate_weight),
               {{weight_.get(), width_, dtype_}, experts_, width_});
  if (!bias_) return;
  simt::repack(queue, simt::matrix_of(*args.gate_bias), {{bias_.get(), 1, MOER_F32}, experts_, 1});
}

kit::WorkspaceNeed Gate::workspace(int64_t max_tokens) const {
  return {max_tokens == 0 ? 0 : regions(max_tokens).end, kWorkspaceAlignment};
}

void Gate::project(const Queue& queue, const moer_route_args& args, simt::SelectJob& job) const {
  const moer_tensor& hidden = *args.hidden_states;
  const Regions at = regions(job.batch.tokens);
  auto* workspace = static_cast<char*>(args.workspace);
  Matmul::Operands operands{weight_.get(), simt::rows_from(kit::view_of(&hidden), job.first_row),
                            job.rows, reinterpret_cast<float*>(workspace + at.logits), workspace};

  const moer_dtype dtype = hidden.dtype == dtype_ ? dtype_ : MOER_F32;
  if (!reads_in_place(hidden)) {
    const kit::View copy{workspace + at.hidden, width_, dtype};
    simt::repack(queue, {operands.hidden, job.rows, hidden.shape[1]}, {copy, job.rows, width_});
    operands.hidden = copy;
  }
  if (dtype != dtype_) {
    const kit::View copy{workspace + at.weight, width_, dtype};
    if (job.first_row == 0) {
      simt::repack(queue, {{weight_.get(), width_, dtype_}, experts_, width_},
                   {copy, experts_, width_});
    }
    operands.weight = copy.data;
  }
  if (job.rows == 1) operands.hidden.stride = width_;  // a lone row may come with any stride
  (dtype == dtype_ ? own_type_ : *widened_).run(operands, queue.stream());

  job.batch.logits = {operands.logits, experts_, MOER_F32};
  job.gate_bias = static_cast<const float*>(bias_.get());
}

Gate::Regions Gate::regions(int64_t tokens) const {
  const int64_t rows = std::min(tokens, max_rows_);
  Regions at{};
  at.logits = Matmul::scratch_size(experts_, rows);
  at.hidden = at.logits + f32_region(rows, experts_);
  at.weight = at.hidden + f32_region(rows, width_);
  at.end = at.weight + (widened_ ? f32_region(experts_, width_) : 0);
  return at;
}

bool Gate::reads_in_place(const moer_tensor& hidden) const {
  const bool aligned_rows =
      hidden.shape[0] == 1 || (hidden.row_stride <= INT32_MAX &&
                               hidden.row_stride * kit::size_of(dtype_) % kOperandAlignment == 0);
  return hidden.dtype == dtype_ && hidden.shape[1] == width_ && aligned_rows &&
         reinterpret_cast<uintptr_t>(hidden.data) % kOperandAlignment == 0;
}

void Gate::warm_up(const Context& context, cudaStream_t stream) const {
  const Regions at = regions(max_rows_);
  const std::shared_ptr<void> memory = context.buffer(at.end);
  auto* workspace = static_cast<char*>(memory.get());
  void* hidden = workspace + at.hidden;
  auto* logits = reinterpret_cast<float*>(workspace + at.logits);
  check(cudaMemsetAsync(hidden, 0, at.end - at.hidden, stream), "clearing memory");
  for (int64_t rows = 1; rows <= max_rows_; rows *= 2) {
    own_type_.run({weight_.get(), {hidden, width_, dtype_}, rows, logits, workspace}, stream);
    if (!widened_) continue;
    widened_->run({workspace + at.weight, {hidden, width_, MOER_F32}, rows, logits, workspace},
                  stream);
  }
  check(cudaStreamSynchronize(stream), "preparing a gate");
}

}  // namespace moe_router::cuda
