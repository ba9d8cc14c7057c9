// The element types, their sizes and names, and sets of them.
#pragma once

#include <array>
#include <cstdint>

#include "moe_router/types.h"

#if defined(__CUDACC__)
#define MOER_INLINE __host__ __device__ __forceinline__
#else
#define MOER_INLINE inline __attribute__((always_inline))
#endif

namespace moe_router::kit {

// A name is "" where the library has no such type.
struct DtypeRow {
  moer_dtype dtype;
  int size;                 // of an element, in bytes
  int values;               // in an element
  const char* name;         // ours, in messages and options
  const char* torch;        // an attribute of the module
  const char* numpy;        // some need ml_dtypes
  const char* safetensors;  // in a file's header
};

// clang-format off
inline constexpr std::array kDtypes{
  DtypeRow{MOER_F32,     4, 1, "f32",  "float32",          "float32",        "F32"},
  DtypeRow{MOER_BF16,    2, 1, "bf16", "bfloat16",         "bfloat16",       "BF16"},
  DtypeRow{MOER_F16,     2, 1, "f16",  "float16",          "float16",        "F16"},
  DtypeRow{MOER_I32,     4, 1, "i32",  "int32",            "int32",          "I32"},
  DtypeRow{MOER_I64,     8, 1, "i64",  "int64",            "int64",          "I64"},
  DtypeRow{MOER_BOOL,    1, 1, "bool", "bool",             "bool",           "BOOL"},
  DtypeRow{MOER_F8_E4M3, 1, 1, "e4m3", "float8_e4m3fn",    "float8_e4m3fn",  "F8_E4M3"},
  DtypeRow{MOER_E8M0,    1, 1, "e8m0", "float8_e8m0fnu",   "float8_e8m0fnu", "F8_E8M0"},
  DtypeRow{MOER_FP4X2,   1, 2, "fp4",  "float4_e2m1fn_x2", "",               ""},
  DtypeRow{MOER_INT4X2,  1, 2, "int4", "",                 "",               ""},
};
// clang-format on

// The table's sizes at four bits each, since device code can read a constant but not an array.
constexpr uint64_t kPackedSizes = [] {
  uint64_t sizes = 0;
  for (const DtypeRow& row : kDtypes) sizes |= static_cast<uint64_t>(row.size) << 4 * row.dtype;
  return sizes;
}();

// Bytes per element; 0 for a type that this release does not know.
MOER_INLINE constexpr int size_of(moer_dtype dtype) {
  return static_cast<uint32_t>(dtype) < 16 ? static_cast<int>(kPackedSizes >> 4 * dtype & 15) : 0;
}

// For a type that this release knows.
constexpr const DtypeRow& dtype_row(moer_dtype dtype) { return kDtypes.at(dtype - MOER_F32); }

// A set of moer_dtype values.
using Dtypes = uint32_t;
constexpr Dtypes only(moer_dtype dtype) { return 1U << dtype; }
constexpr Dtypes kFloat = only(MOER_F32) | only(MOER_BF16) | only(MOER_F16);
constexpr Dtypes kIndex = only(MOER_I32) | only(MOER_I64);
constexpr Dtypes kTensorTypes = kFloat | kIndex | only(MOER_BOOL);  // those of a moer_tensor

constexpr bool holds(Dtypes dtypes, moer_dtype dtype) {
  return static_cast<uint32_t>(dtype) < 32 && (dtypes >> dtype & 1) != 0;
}

}  // namespace moe_router::kit
