#include "cpu/experts/wave.hpp"

#include <atomic>
#include <optional>

#include "cpu/threads.hpp"
#include "moe_router/kit/float_mode.hpp"

namespace moe_router::cpu_experts {
namespace {

using gemm::kMaxPanelWidth;
using kit::divide_up;

// Multiply-adds, some microseconds of them, so that waking the threads pays.
constexpr int64_t kMinSharedProducts = 1 << 18;
constexpr int64_t kMinSummedPerTask = 1 << 16;

// Jobs are made smaller until there are this many, so that the last one leaves no worker waiting.
constexpr int64_t kJobsPerWorker = 8;
constexpr int64_t kWideJobsPerWorker = 2;

gemm::Weight weight_of(const kit::Projection& projection, int64_t expert) {
  const kit::Stack& stack = projection.weight;
  const int64_t size = kit::size_of(stack.dtype);
  gemm::Weight weight{
      static_cast<const std::byte*>(stack.data) + expert * stack.expert_stride * size,
      stack.dtype,
      projection.outputs,
      projection.inputs,
      stack.output_stride * size,
      projection.is_transposed() ? std::optional(stack.input_stride * size) : std::nullopt};
  if (kit::Stack grid = projection.scales) {
    grid.data = static_cast<const std::byte*>(grid.data) +
                expert * grid.expert_stride * kit::size_of(grid.dtype);
    weight.scales = {grid, projection.block_outputs, projection.block_inputs,
                     divide_up(projection.inputs, projection.block_inputs)};
  }
  return weight;
}

// Whether the outputs of `b` lie halfway between those of `a`.
bool alternate(const kit::Stack& a, const kit::Stack& b) {
  const int64_t half = a.output_stride / 2;
  return a.dtype == b.dtype && a.output_stride == 2 * half && b.output_stride == 2 * half &&
         a.input_stride == b.input_stride && a.expert_stride == b.expert_stride &&
         static_cast<const std::byte*>(a.data) + half * kit::size_of(a.dtype) == b.data;
}

// Such projections are read as one matrix, from end to end.
bool alternate(const kit::Projection& a, const kit::Projection& b) {
  if (!a || !alternate(a.weight, b.weight)) return false;
  return (!a.scales && !b.scales) ||
         (a.block_outputs == 1 && b.block_outputs == 1 && a.block_inputs == b.block_inputs &&
          alternate(a.scales, b.scales));
}

// A projection's multiplier and bias, for some outputs of one expert.
class Affine {
 public:
  Affine(const Epilogue& epilogue, const kit::Projection& projection, int64_t expert, int64_t first,
         int64_t end, bool has_factors)
      : epilogue_(epilogue),
        count_(has_factors || projection.multiplier || projection.bias ? end - first : 0),
        multiplier_(projection.multiplier_of(expert)) {
    for (int64_t i = 0; i < count_; ++i) bias_[i] = projection.bias_of(expert, first + i);
    std::fill(bias_ + count_, bias_ + kit::round_up(count_, kMaxPanelWidth), 0.0F);
  }

  void apply(float* sums, float factor) const {
    if (count_ > 0) epilogue_.scale_and_shift(sums, count_, multiplier_ * factor, bias_);
  }

 private:
  const Epilogue& epilogue_;
  int64_t count_;
  float multiplier_;
  float bias_[kJobOutputs];
};

}  // namespace

Wave::Wave(const Pass& pass)
    : pass_(pass),
      batch_(pass.batch),
      layout_(pass.layout),
      kernels_(pass.kernels),
      groups_(pass.at<Group>(layout_.groups)),
      row_tokens_(pass.at<int32_t>(layout_.row_tokens)),
      row_weights_(pass.at<float>(layout_.row_weights)),
      activations_{pass.at<std::byte>(layout_.activations), layout_.activation_stride,
                   layout_.activation_dtype},
      expert_outputs_{pass.at<float>(layout_.expert_outputs), layout_.hidden_stride, MOER_F32},
      interleaved_(alternate(batch_.gate_proj, batch_.up_proj)   ? &batch_.gate_proj
                   : alternate(batch_.up_proj, batch_.gate_proj) ? &batch_.up_proj
                                                                 : nullptr) {}

void Wave::add_group(int32_t expert, int64_t rows) {
  groups_[num_groups_++] = {expert, static_cast<int32_t>(rows_), static_cast<int32_t>(rows)};
  const int32_t* slots = pass_.at<int32_t>(layout_.sorted_slots) + earlier_rows_;
  const auto width = static_cast<int32_t>(batch_.width);
  for (const int64_t end = rows_ + rows; rows_ < end; ++rows_) {
    row_tokens_[rows_] = slots[rows_] / width;
    row_weights_[rows_] = batch_.weights.number(row_tokens_[rows_], slots[rows_] % width);
  }
}

void Wave::run(bool is_last) {
  share_jobs(batch_.up_proj, [this](auto&&... job) { run_gate_and_up(job...); });
  share_jobs(batch_.down_proj, [this](auto&&... job) { run_down(job...); });
  const int64_t summed = (rows_ + batch_.tokens) * batch_.hidden_size;
  const int64_t tasks =
      std::clamp<int64_t>(summed / kMinSummedPerTask, 1, std::min(batch_.workers, batch_.tokens));
  simd::parallel_for(pass_.pool, tasks, [&](int64_t task, int32_t /*worker*/) {
    sum_tokens(batch_.tokens * task / tasks, batch_.tokens * (task + 1) / tasks, is_last);
  });
  earlier_rows_ += rows_;
  num_groups_ = rows_ = 0;
}

// Each task starts with a job of its own, and then draws from a counter.
template <class Run>
void Wave::share_jobs(const kit::Projection& projection, const Run& run) const {
  const int64_t outputs = projection.outputs;
  const int64_t workers =
      rows_ * outputs * projection.inputs < kMinSharedProducts ? 1 : batch_.workers;
  const int64_t panels = divide_up(outputs, kMaxPanelWidth);
  const bool wide = projection.is_transposed() && rows_ <= num_groups_ * gemm::kMaxWideRows;
  const int64_t fair = workers == 1 ? panels
                                    : num_groups_ * panels /
                                          (workers * (wide ? kWideJobsPerWorker : kJobsPerWorker));
  const int64_t group_jobs = divide_up(
      panels,
      std::clamp<int64_t>(fair, 1, (wide ? kWideJobOutputs : kJobOutputs) / kMaxPanelWidth));
  const int64_t jobs = num_groups_ * group_jobs, tasks = std::min(jobs, workers);
  if (jobs == 0) return;
  const auto job_at = [&](int64_t index) {
    const auto boundary = [&](int64_t part) {
      return std::min(panels * part / group_jobs * kMaxPanelWidth, outputs);
    };
    const int64_t part = index % group_jobs;
    return Job{groups_ + index / group_jobs, boundary(part), boundary(part + 1)};
  };
  alignas(gemm::kCacheLine) std::atomic<int64_t> drawn = tasks;
  const auto draw = [&] { return drawn.fetch_add(1, std::memory_order_relaxed); };
  simd::parallel_for(pass_.pool, tasks, [&](int64_t task, int32_t /*worker*/) {
    const kit::StandardFloatMode float_mode;
    auto* memory = pass_.at<std::byte>(layout_.workers + task * layout_.worker_size);
    for (int64_t index = task; index < jobs;) {
      // A job that is drawn early is prefetched. The last few go to whoever is free.
      const bool early = index + 2 * (tasks - 1) < jobs && jobs >= 2 * tasks;
      const int64_t next = early ? draw() : jobs;
      const Job following = job_at(std::min(next, jobs - 1));
      Job rest = job_at(index);
      // A wide job's sums have room for few rows.
      while (rest.group->rows > gemm::kMaxWideRows && rest.end - rest.first > kJobOutputs) {
        const Job part{rest.group, rest.first, rest.first + kJobOutputs};
        rest.first = part.end;
        const Job then{rest.group, rest.first, std::min(rest.first + kJobOutputs, rest.end)};
        run(part, &then, memory);
      }
      run(rest, next < jobs ? &following : nullptr, memory);
      index = early ? next : draw();
    }
  });
}

gemm::Weight Wave::first_weight(const Job& job) const {
  if (interleaved_ == nullptr) {
    const kit::Projection& first = batch_.gate_proj ? batch_.gate_proj : batch_.up_proj;
    return weight_of(first, job.group->expert).slice(job.first, job.end);
  }
  gemm::Weight both = weight_of(*interleaved_, job.group->expert);
  both.n_stride /= 2;
  both.scales.grid.output_stride /= 2;
  return both.slice(2 * job.first, 2 * job.end);
}

void Wave::run_gate_and_up(const Job& job, const Job* next, std::byte* memory) const {
  const Group& group = *job.group;
  auto* sums = reinterpret_cast<float*>(memory);
  const int64_t half = kit::round_up(job.end - job.first, kMaxPanelWidth);
  const auto multiply = [&](const gemm::Weight& weight, float* c, const gemm::Weight* then) {
    const gemm::Block block{batch_.hidden_states,
                            group.rows,
                            weight.k,
                            0,
                            weight.n,
                            c,
                            sums_stride(half),
                            memory + layout_.worker_scratch,
                            row_tokens_ + group.first_row};
    kernels_.gemm.multiply_streamed(weight, block, then, kernels_.units);
  };
  const gemm::Weight following = first_weight(next != nullptr ? *next : job);
  const gemm::Weight* then = next != nullptr ? &following : nullptr;
  const bool has_gate = static_cast<bool>(batch_.gate_proj);
  if (has_gate && interleaved_ == nullptr) {
    const gemm::Weight up = weight_of(batch_.up_proj, group.expert).slice(job.first, job.end);
    multiply(first_weight(job), sums, &up);
    multiply(up, sums + half, then);
  } else {
    multiply(first_weight(job), sums, then);
  }

  for (int64_t first = 0; first < job.end - job.first; first += kJobOutputs) {
    const Job part{&group, job.first + first, std::min(job.first + first + kJobOutputs, job.end)};
    activate(part, sums + (interleaved_ != nullptr ? 2 * first : first), half);
  }
}

// Each row of `sums` has gate's outputs and then, `half` further on, up's. Or they alternate.
void Wave::activate(const Job& job, float* sums, int64_t half) const {
  const Group& group = *job.group;
  const Epilogue& epilogue = kernels_.epilogue;
  const bool has_gate = static_cast<bool>(batch_.gate_proj), weighs = batch_.weights_on_input;
  const Affine gate_affine(epilogue, batch_.gate_proj, group.expert, job.first, job.end, weighs);
  const Affine up_affine(epilogue, batch_.up_proj, group.expert, job.first, job.end, weighs);
  kit::View to = activations_;
  to.data = static_cast<std::byte*>(to.data) + job.first * kit::size_of(to.dtype);
  for (int64_t row = group.first_row; row < group.first_row + group.rows; ++row) {
    float separated[2][kJobOutputs];
    float *gate = has_gate ? sums : nullptr, *up = has_gate ? sums + half : sums;
    if (interleaved_ != nullptr) {
      epilogue.deinterleave(sums, job.end - job.first, separated[0], separated[1]);
      const bool gate_is_first = interleaved_ == &batch_.gate_proj;
      gate = separated[gate_is_first ? 0 : 1];
      up = separated[gate_is_first ? 1 : 0];
    }
    const float factor = weighs ? row_weights_[row] : 1.0F;
    if (has_gate) gate_affine.apply(gate, factor);
    up_affine.apply(up, factor);
    epilogue.activate(batch_.activation, gate, up, job.end - job.first, to.from_row(row));
    sums += sums_stride(half);
  }
}

void Wave::run_down(const Job& job, const Job* next, std::byte* memory) const {
  const auto weight_for = [this](const Job& each) {
    return weight_of(batch_.down_proj, each.group->expert).slice(each.first, each.end);
  };
  const Group& group = *job.group;
  const gemm::Weight weight = weight_for(job),
                     following = weight_for(next != nullptr ? *next : job);
  const gemm::Block block{activations_.from_row(group.first_row),
                          group.rows,
                          weight.k,
                          0,
                          weight.n,
                          expert_outputs_.row<float>(group.first_row) + job.first,
                          expert_outputs_.stride,
                          memory + layout_.worker_scratch};
  kernels_.gemm.multiply_streamed(weight, block, next != nullptr ? &following : nullptr,
                                  kernels_.units);
  for (int64_t first = job.first; first < job.end; first += kJobOutputs) {
    const int64_t end = std::min(first + kJobOutputs, job.end);
    const Affine affine(kernels_.epilogue, batch_.down_proj, group.expert, first, end, false);
    for (int64_t row = 0; row < group.rows; ++row) {
      affine.apply(expert_outputs_.row<float>(group.first_row + row) + first, 1);
    }
  }
}

// A token's rows are added in the order of their experts, whichever waves they fall in.
void Wave::sum_tokens(int64_t first, int64_t end, bool is_last) const {
  const kit::StandardFloatMode float_mode;
  const Epilogue& epilogue = kernels_.epilogue;
  const int64_t stride = layout_.hidden_stride;
  auto* totals = pass_.at<float>(layout_.totals);
  if (earlier_rows_ == 0) std::fill(totals + first * stride, totals + end * stride, 0.0F);
  for (int64_t row = 0; row < rows_; ++row) {
    const int64_t token = row_tokens_[row];
    if (token < first || token >= end) continue;
    epilogue.accumulate(totals + token * stride, expert_outputs_.row<float>(row),
                        batch_.hidden_size, batch_.weights_on_input ? 1.0F : row_weights_[row]);
  }
  for (int64_t token = first; is_last && token < end; ++token) {
    epilogue.store(totals + token * stride, batch_.hidden_size, batch_.output.from_row(token));
  }
}

}  // namespace moe_router::cpu_experts
