// Dense tensors in the host's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moe_router/types.h"

namespace moe_router::checkpoint {

using Shape = std::vector<int64_t>;

struct Tensor {
  moer_dtype dtype = MOER_F32;
  Shape shape;
  std::vector<std::byte> bytes;  // row by row
};

using Tensors = std::map<std::string, Tensor>;

// A tensor as its file's header gives it, so that it can be refused before its data is read.
struct StoredTensor {
  moer_dtype dtype = MOER_F32;
  Shape shape;
  std::function<Tensor()> read;
};

using StoredTensors = std::map<std::string, StoredTensor>;

// The size of a tensor, or nothing if that is past what int64_t holds.
std::optional<uint64_t> byte_size(int element_size, const Shape& shape);

Tensor zeros(moer_dtype dtype, const Shape& shape);

// As safetensors files spell types: "F32", "BF16" and so on.
std::optional<moer_dtype> dtype_named(std::string_view name);

}  // namespace moe_router::checkpoint
