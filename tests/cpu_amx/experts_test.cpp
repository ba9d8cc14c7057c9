// cpu_amx's experts.
#include <doctest/doctest.h>

#include "cases/generate.hpp"
#include "cpu_amx/environment.hpp"
#include "cpu_experts/layers.hpp"
#include "support/skip.hpp"

namespace moe_router::test {

TEST_CASE("child: experts on tiles" * doctest::skip()) {
  const CpuPlugin plugin = cpu_amx();
  CHECK((plugin.info().flags & MOER_INFO_BATCH_INVARIANT_EXPERTS) == 0);
  const auto products = [] {
    return emulator_counts() ? emulator_counts()->tile_products.load() : 0;
  };
  // A last tile of rows may be partial, alone or one of two, and so may a last tile of outputs.
  const auto check_on_tiles = [&](const LayerShape& shape) {
    INFO(shape.format);
    const auto before = products();
    run_experts(plugin, layer_case(shape, {9, 16, 35, 1, 48}), 3);
    if (emulator_counts() != nullptr) CHECK(products() > before);
  };
  for (const kit::WeightFormat& format : kit::kWeightFormats) {
    if (format.dtype != MOER_F32 && format.dtype != MOER_F16)
      check_on_tiles({format.name, 290, 46, 5});
  }
  check_on_tiles({"bf16", 290, 46, 5, true});
  for (int seed = 1; seed <= 60; ++seed) {
    run_experts(plugin, conformance::draw_case<moer_experts_args>(seed, {.max_logits = 100000}));
  }
}
TEST_CASE("on AMX, experts in bf16 and in each quantized format run on tiles and are right") {
  if (!can_run_amx()) return skip("cpu_amx's experts on AMX", kNoAmx);
  run_child("experts on tiles", on_amx());
}

TEST_CASE("child: experts alone" * doctest::skip()) {
  CpuPlugin exact = cpu_amx();
  exact.exact_gate = true;
  CHECK((exact.info().flags & MOER_INFO_BATCH_INVARIANT_EXPERTS) != 0);
  CHECK(!was_granted_amx());

  CpuPlugin plugin = cpu_amx();
  plugin.named_uses = MOER_USE_EXPERTS;
  CHECK(std::string(plugin.info().isa) == "amx");
  CHECK(was_granted_amx());
  CHECK(!is_mapped("libmoednn"));
}
TEST_CASE("experts ask for AMX, unless exact_gate is set, and need no oneDNN") {
  if (!can_run_amx()) return skip("cpu_amx's experts on AMX", kNoAmx);
  run_child("experts alone", on_amx());
}

TEST_CASE("off AMX, its experts are cpu_generic's") {
  if (!has_avx512()) return skip("cpu_amx on AVX-512", "this CPU lacks it");
  const CpuPlugin plugin = cpu_amx({{"max_isa", "avx512_bf16"}});
  CHECK((plugin.info().flags & MOER_INFO_BATCH_INVARIANT_EXPERTS) != 0);
  const ExpertsCase test = layer_case({"int4", 290, 46, 2}, {40, 1});
  CHECK((run_experts(plugin, test) == run_experts(CpuPlugin(shipped_plugin("cpu_generic")), test)));
}

}  // namespace moe_router::test
