// The JSON header of a safetensors file.
#pragma once

#include "checkpoint/tensor.hpp"

namespace moe_router::checkpoint {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // as in the format's own reader
constexpr size_t kMaxRank = 16;

struct TensorEntry {
  std::string dtype;  // as the file spells it; it may be a type that we don't read
  Shape shape;
  uint64_t begin = 0;  // in the data that follows the header
  uint64_t end = 0;
};

using TensorEntries = std::map<std::string, TensorEntry>;

struct Header {
  TensorEntries entries;
  std::map<std::string, std::string> metadata;
};

// Checks that the tensors fill `data_size` bytes exactly. Throws an Error that names `origin`.
Header parse_header(std::string_view json, uint64_t data_size, const std::string& origin);

}  // namespace moe_router::checkpoint
