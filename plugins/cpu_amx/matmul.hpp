// One oneDNN matrix product of a fixed shape, on packed panels.
#pragma once

#include <optional>
#include <string_view>

#include "cpu/gate/packed_weight.hpp"
#include "cpu_amx/onednn.hpp"

namespace moe_router::cpu_amx {

// The layouts that oneDNN's kernels read in place have panels of a multiple of this many experts.
constexpr int kPanelLanes = 16;

class Matmul {
 public:
  // Rows of `weight.columns` elements of the weight's type, times `experts` neighbouring experts,
  // giving f32. Nothing if oneDNN has no kernel for it whose name starts with `kernel`.
  static std::optional<Matmul> create(const cpu_gate::Panels& weight, int64_t rows, int64_t experts,
                                      std::string_view kernel);

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t scratch_size() const;

  // All rows are dense. Threads may share this, each with its own scratch.
  void run(const void* hidden, const void* panels, float* logits, void* scratch) const;

 private:
  Matmul(int64_t rows, Owned<dnnl_primitive_desc> description);
  [[nodiscard]] const_dnnl_memory_desc_t layout(dnnl_query_t operand) const;

  const OneDnn* api_ = &OneDnn::get();
  int64_t rows_;
  Owned<dnnl_primitive_desc> description_;
  Owned<dnnl_primitive> primitive_;
};

}  // namespace moe_router::cpu_amx
