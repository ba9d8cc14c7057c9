// The real plugin, with or without a GPU.
#include <cuda.h>
#include <dlfcn.h>
#include <doctest/doctest.h>

#include "gpu/checks.hpp"
#include "support/paths.hpp"
#include "support/process.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

std::string plugin_path() { return build_dir() / "lib/moe_router/libmoe_router_cuda.so"; }

// Asks the driver itself, so that a fault in the plugin can't pass for a missing GPU.
std::string why_no_gpu() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) return "there is no NVIDIA driver";
  const auto init = reinterpret_cast<decltype(&cuInit)>(dlsym(driver, "cuInit"));
  const auto attribute =
      reinterpret_cast<decltype(&cuDeviceGetAttribute)>(dlsym(driver, "cuDeviceGetAttribute"));
  int major = 0;
  if (init(0) != CUDA_SUCCESS ||
      attribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0) != CUDA_SUCCESS) {
    return "the NVIDIA driver offers no GPU";
  }
  return major >= 8 ? "" : "the GPU is older than sm_80";
}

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
  if (const std::string reason = why_no_gpu(); !reason.empty()) {
    return skip("the cuda plugin on a GPU", reason);
  }
  const Finished checks = run({build_dir() / "tests/gpu_check", plugin_path(), "check", "--brief"});
  CHECK_MESSAGE(checks.exit_code == 0, checks.out, checks.err);
}

}  // namespace
}  // namespace moe_router::test
