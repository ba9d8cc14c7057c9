// Runs the experts on some neighbouring rows of a pass: gate and up, then down, then the sum.
#pragma once

#include "cpu/experts/experts.hpp"
#include "cpu/experts/layout.hpp"

namespace moe_router::cpu_experts {

struct Pass {
  kit::ExpertsBatch batch;  // of its tokens alone
  Layout layout;
  std::byte* workspace;
  const moer_thread_pool* pool;
  const Kernels& kernels;

  template <class Element>
  [[nodiscard]] Element* at(int64_t offset) const {
    return reinterpret_cast<Element*>(workspace + offset);
  }
};

class Wave {
 public:
  explicit Wave(const Pass& pass);

  [[nodiscard]] int64_t rows() const { return rows_; }

  // Takes the pass's next `rows` rows.
  void add_group(int32_t expert, int64_t rows);

  // Adds its rows to the tokens' totals, and is then empty. The last wave writes the output.
  void run(bool is_last);

 private:
  // Outputs `first` to `end` - 1 of one group.
  struct Job {
    const Group* group;
    int64_t first, end;
  };

  // Calls run(job, the worker's next job or null, the worker's memory) for a projection's jobs.
  template <class Run>
  void share_jobs(const kit::Projection& projection, const Run& run) const;

  [[nodiscard]] gemm::Weight first_weight(const Job& job) const;
  void run_gate_and_up(const Job& job, const Job* next, std::byte* memory) const;
  void activate(const Job& job, float* sums, int64_t half) const;
  void run_down(const Job& job, const Job* next, std::byte* memory) const;
  void sum_tokens(int64_t first, int64_t end, bool is_last) const;

  const Pass& pass_;
  const kit::ExpertsBatch& batch_;
  const Layout& layout_;
  const Kernels& kernels_;
  Group* groups_;
  int32_t* row_tokens_;
  float* row_weights_;
  kit::View activations_, expert_outputs_;
  // The one of gate and up that comes first, if they are alternate outputs of one matrix.
  const kit::Projection* interleaved_;
  int64_t num_groups_ = 0, rows_ = 0, earlier_rows_ = 0;
};

}  // namespace moe_router::cpu_experts
