// The element types, their names, and sets of them.
#pragma once

#include <array>
#include <cstdint>

#include "moe_router/types.h"

namespace moe_router::kit {

struct DtypeRow {
  moer_dtype dtype;
  const char* name;         // ours, in messages and options
  const char* python;       // NumPy's and torch's
  const char* safetensors;  // in a file's header
};

// clang-format off
inline constexpr std::array kDtypes{
  DtypeRow{MOER_F32,  "f32",  "float32",  "F32"},
  DtypeRow{MOER_BF16, "bf16", "bfloat16", "BF16"},
  DtypeRow{MOER_F16,  "f16",  "float16",  "F16"},
  DtypeRow{MOER_I32,  "i32",  "int32",    "I32"},
  DtypeRow{MOER_I64,  "i64",  "int64",    "I64"},
  DtypeRow{MOER_BOOL, "bool", "bool",     "BOOL"},
};
// clang-format on

// For a type that this release knows.
constexpr const DtypeRow& dtype_row(moer_dtype dtype) { return kDtypes.at(dtype - MOER_F32); }

// A set of moer_dtype values.
using Dtypes = uint32_t;
constexpr Dtypes only(moer_dtype dtype) { return 1U << dtype; }
constexpr Dtypes kFloat = only(MOER_F32) | only(MOER_BF16) | only(MOER_F16);
constexpr Dtypes kIndex = only(MOER_I32) | only(MOER_I64);

constexpr bool holds(Dtypes dtypes, moer_dtype dtype) {
  return static_cast<uint32_t>(dtype) < 32 && (dtypes >> dtype & 1) != 0;
}

}  // namespace moe_router::kit
