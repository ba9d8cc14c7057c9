// Random types, layouts and indices for the tensors of one case.
#pragma once

#include "cases/random.hpp"
#include "cases/tensor.hpp"

namespace moe_router::conformance {

class Draw {
 public:
  explicit Draw(Random& random);

  moer_dtype float_type();
  moer_dtype index_type();

  // Full of canaries, with random gaps and a random place in memory.
  Tensor matrix(moer_dtype dtype, int64_t rows, int64_t columns);
  Tensor vector(moer_dtype dtype, int64_t size);
  // The same elements in such a layout. An absent tensor stays absent.
  Tensor laid_out(const Tensor& tensor);

  // Fills it with numbers from low to high, and in some tensors with strays from outside.
  Tensor with_indices(Tensor tensor, int64_t low, int64_t high);
  // Overwrites a random share of it with strays.
  Tensor with_strays(Tensor tensor, int64_t low, int64_t high);
  // Any byte but 0 is true.
  Tensor mask(int64_t size);

 private:
  int64_t stray_index(moer_dtype dtype, int64_t low, int64_t high);

  Random& random_;
  int strided_;  // the chance of gaps in each tensor, in percent
};

}  // namespace moe_router::conformance
