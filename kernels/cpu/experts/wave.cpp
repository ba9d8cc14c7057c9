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
constexpr int64_t kJobsPerWorker = 16;

// Up to this many rows, reading the weight sets the pace. A job is then one panel, which lies in
// one piece, and a worker draws its next job early so as to prefetch it.
constexpr int64_t kStreamingRows = 32;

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
    weight.scales = {grid, projection.block_outputs, projection.block_inputs};
  }
  return weight;
}

// Whether `second`'s outputs lie between `first`'s.
bool alternate(const kit::Projection& first, const kit::Projection& second) {
  const kit::Stack &a = first.weight, &b = second.weight;
  return first.is_transposed() && a.dtype == b.dtype && a.output_stride == 2 &&
         b.output_stride == 2 && a.input_stride == b.input_stride &&
         a.expert_stride == b.expert_stride &&
         static_cast<const std::byte*>(a.data) + kit::size_of(a.dtype) == b.data;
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
  groups_[num_groups_++] = {expert, static_cast<int32_t>(rows_), static_cast<int32_t>(rows), 0, 0};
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

int64_t Wave::cut_jobs(const kit::Projection& projection, int64_t workers) {
  const int64_t panels = num_groups_ * divide_up(projection.outputs, kMaxPanelWidth);
  const int64_t fair =
      workers == 1 ? kJobOutputs : panels / (workers * kJobsPerWorker) * kMaxPanelWidth;
  const int64_t most = std::clamp(fair, kMaxPanelWidth, kJobOutputs);
  int64_t jobs = 0;
  for (Group* group = groups_; group != groups_ + num_groups_; ++group) {
    const bool streams = group->rows <= kStreamingRows && !projection.is_transposed();
    group->job_outputs = static_cast<int32_t>(streams ? kMaxPanelWidth : most);
    group->end_job = jobs += divide_up(projection.outputs, group->job_outputs);
  }
  return jobs;
}

Wave::Job Wave::job_at(int64_t index, int64_t outputs) const {
  const Group* group = std::partition_point(
      groups_, groups_ + num_groups_, [index](const Group& each) { return each.end_job <= index; });
  const int64_t first = (index - (group == groups_ ? 0 : group[-1].end_job)) * group->job_outputs;
  return {group, first, std::min(first + group->job_outputs, outputs)};
}

// Each task starts with a job of its own, and then draws from a counter.
template <class Run>
void Wave::share_jobs(const kit::Projection& projection, const Run& run) {
  const bool is_small = rows_ * projection.outputs * projection.inputs < kMinSharedProducts;
  const int64_t workers = is_small ? 1 : batch_.workers;
  const int64_t jobs = cut_jobs(projection, workers), tasks = std::min(jobs, workers);
  if (jobs == 0) return;
  alignas(gemm::kCacheLine) std::atomic<int64_t> drawn = tasks;
  const auto draw = [&]() -> std::optional<Job> {
    const int64_t index = drawn.fetch_add(1, std::memory_order_relaxed);
    return index < jobs ? std::optional(job_at(index, projection.outputs)) : std::nullopt;
  };
  simd::parallel_for(pass_.pool, tasks, [&](int64_t task, int32_t /*worker*/) {
    const kit::StandardFloatMode float_mode;
    auto* memory = pass_.at<std::byte>(layout_.workers + task * layout_.worker_size);
    for (std::optional<Job> job = job_at(task, projection.outputs); job;) {
      // With few jobs, one drawn early would be missed by a worker that has none.
      const bool early = job->group->rows <= kStreamingRows && jobs >= 2 * tasks;
      const std::optional<Job> next = early ? draw() : std::nullopt;
      run(*job, next ? &*next : nullptr, memory);
      job = early ? next : draw();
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
  return both.slice(2 * job.first, 2 * job.end);
}

void Wave::run_gate_and_up(const Job& job, const Job* next, std::byte* memory) const {
  const Group& group = *job.group;
  auto* sums = reinterpret_cast<float*>(memory);
  const auto multiply = [&](const gemm::Weight& weight, float* c, const gemm::Weight* then) {
    const gemm::Block block{batch_.hidden_states,
                            group.rows,
                            weight.k,
                            0,
                            weight.n,
                            c,
                            kSumsStride,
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
    multiply(up, sums + kJobOutputs, then);
  } else {
    multiply(first_weight(job), sums, then);
  }

  const Epilogue& epilogue = kernels_.epilogue;
  const bool weighs = batch_.weights_on_input;
  const Affine gate_affine(epilogue, batch_.gate_proj, group.expert, job.first, job.end, weighs);
  const Affine up_affine(epilogue, batch_.up_proj, group.expert, job.first, job.end, weighs);
  kit::View to = activations_;
  to.data = static_cast<std::byte*>(to.data) + job.first * kit::size_of(to.dtype);
  for (int64_t row = group.first_row; row < group.first_row + group.rows;
       ++row, sums += kSumsStride) {
    float separated[2][kJobOutputs];
    float *gate = has_gate ? sums : nullptr, *up = has_gate ? sums + kJobOutputs : sums;
    if (interleaved_ != nullptr) {
      epilogue.deinterleave(sums, job.end - job.first, separated[0], separated[1]);
      const bool gate_is_first = interleaved_ == &batch_.gate_proj;
      gate = separated[gate_is_first ? 0 : 1];
      up = separated[gate_is_first ? 1 : 0];
    }
    const float factor = weighs ? row_weights_[row] : 1.0F;
    if (has_gate) gate_affine.apply(gate, factor);
    up_affine.apply(up, factor);
    epilogue.activate(batch_.activation, gate, up, job.end - job.first, simd::from_row(to, row));
  }
}

void Wave::run_down(const Job& job, const Job* next, std::byte* memory) const {
  const auto weight_for = [this](const Job& each) {
    return weight_of(batch_.down_proj, each.group->expert).slice(each.first, each.end);
  };
  const Group& group = *job.group;
  const gemm::Weight weight = weight_for(job),
                     following = weight_for(next != nullptr ? *next : job);
  const gemm::Block block{simd::from_row(activations_, group.first_row),
                          group.rows,
                          weight.k,
                          0,
                          weight.n,
                          expert_outputs_.row<float>(group.first_row) + job.first,
                          expert_outputs_.stride,
                          memory + layout_.worker_scratch};
  kernels_.gemm.multiply_streamed(weight, block, next != nullptr ? &following : nullptr,
                                  kernels_.units);
  const Affine affine(kernels_.epilogue, batch_.down_proj, group.expert, job.first, job.end, false);
  for (int64_t row = 0; row < group.rows; ++row) affine.apply(block.c + row * block.c_stride, 1);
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
    epilogue.store(totals + token * stride, batch_.hidden_size,
                   simd::from_row(batch_.output, token));
  }
}

}  // namespace moe_router::cpu_experts
