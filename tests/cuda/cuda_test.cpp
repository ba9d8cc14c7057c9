// The real plugin, with or without a GPU.
#include <doctest/doctest.h>

#include "gpu/cases.hpp"
#include "support/paths.hpp"
#include "support/process.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

std::string plugin_path() { return build_dir() / "lib/moe_router/libmoe_router_cuda.so"; }

TEST_CASE("the plugin loads without the driver and without cuBLASLt") {
  CHECK(std::string(open_plugin(plugin_path()).device) == "cuda");
  const std::string maps = read_file("/proc/self/maps");
  CHECK(mentions(maps, "libmoe_router_cuda.so"));
  CHECK_FALSE(mentions(maps, "libcuda"));
  CHECK_FALSE(mentions(maps, "libcublas"));
}

TEST_CASE("without a GPU, info exits 1 and names the driver or the device") {
  TempDir folder;
  const std::string config =
      folder.write("router.yaml",
                   "routing: {num_experts: 8, top_k: 2, scoring_func: softmax, renormalize: true}");
  const Finished info = run({build_dir() / "bin/moe-router", "info", config, "--device", "cuda"},
                            {"CUDA_VISIBLE_DEVICES="});
  CHECK(info.exit_code == 1);
  CHECK(mentions(info.err, "NVIDIA driver"));
}

TEST_CASE("on a GPU the plugin passes gpu-check's checks") {
  const std::string refusal = Subject{open_plugin(plugin_path())}.refusal();
  if (!refusal.empty()) return skip("the cuda plugin on a GPU", refusal);
  const Finished checks = run({build_dir() / "tests/gpu_check", plugin_path(), "check", "--brief"});
  CHECK_MESSAGE(checks.exit_code == 0, checks.out, checks.err);
}

}  // namespace
}  // namespace moe_router::test
