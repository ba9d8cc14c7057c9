// What must hold for any bytes that reach a reader. A breach throws, crashes or hangs.
#pragma once

#include <array>
#include <string_view>

namespace moe_router::test {

void fuzz_yaml(std::string_view bytes);
void fuzz_model(std::string_view bytes);
void fuzz_safetensors(std::string_view bytes);

struct FuzzTarget {
  std::string_view name;  // also its folder in inputs/
  void (*run)(std::string_view bytes);
};

constexpr std::array<FuzzTarget, 3> kFuzzTargets{
    {{"yaml", fuzz_yaml}, {"model", fuzz_model}, {"safetensors", fuzz_safetensors}}};

}  // namespace moe_router::test
