// oneDNN's products of bf16 rows and packed panels, each compiled for one shape.
#pragma once

#include <optional>
#include <vector>

#include "cpu/gemm/gemm.hpp"
#include "cpu_amx/onednn.hpp"

namespace moe_router::cpu_amx {

// The layouts that oneDNN's kernels read in place have panels of a multiple of this many experts.
constexpr int kPanelLanes = 16;

// Blocks are quickest at a multiple of kRowUnit rows. oneDNN itself goes through a large batch in
// at most kMaxRows at a time.
constexpr int64_t kRowUnit = 32;
constexpr int64_t kMaxRows = 256;

// The instructions that oneDNN has and our kernel lacks.
struct MatrixUnit {
  int speedup;
  bool is_amx;

  // The time of one call, counted in our own kernel's multiply-adds.
  [[nodiscard]] int64_t cost(int64_t products) const {
    constexpr int64_t kCallCost = 1 << 17;  // a microsecond or two
    return kCallCost + products / speedup;
  }
};

// [rows, columns] times `experts` neighbouring experts in panels of `width`, giving f32.
struct MatmulShape {
  int64_t columns, experts, width;
};

class Matmul {
 public:
  // Nothing if oneDNN has no fast kernel for the shape.
  static std::optional<Matmul> compile(int64_t rows, const MatmulShape& shape);

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t scratch_size() const;

  // All rows are dense. Threads may share this, each with its own scratch. oneDNN takes a little
  // from the heap, and false means that there was none, or that it failed otherwise.
  [[nodiscard]] bool run(const void* hidden, const void* panels, float* logits,
                         void* scratch) const noexcept;

 private:
  Matmul(const OneDnn& api, int64_t rows, Owned<dnnl_primitive_desc> description);
  [[nodiscard]] const_dnnl_memory_desc_t layout(dnnl_query_t operand) const;

  const OneDnn* api_;
  int64_t rows_;
  Owned<dnnl_primitive_desc> description_;
  Owned<dnnl_primitive> primitive_;
};

// oneDNN compiles its last small kernels in the first product that it runs. Within `route`, that
// could neither fail cleanly nor be safe from fork.
void run_first_product();

// Products of one shape for a few row counts. Each takes about a millisecond to compile, so blocks
// are padded to fit.
class Matmuls {
 public:
  Matmuls(const MatrixUnit& unit, const MatmulShape& shape, int64_t min_rows, int64_t max_rows);

  // The smallest that holds `rows`, or null.
  [[nodiscard]] const Matmul* holding(int64_t rows) const;
  // The most rows that a block of up to `rows` is padded to.
  [[nodiscard]] int64_t padded_rows(int64_t rows) const;
  [[nodiscard]] int64_t cost(const Matmul& matmul) const {
    return unit_.cost(matmul.rows() * shape_.columns * shape_.experts);
  }

  [[nodiscard]] int64_t scratch_size() const { return scratch_size_; }

 private:
  MatrixUnit unit_;
  MatmulShape shape_;
  std::vector<Matmul> by_rows_;
  int64_t scratch_size_ = 0;
};

}  // namespace moe_router::cpu_amx
