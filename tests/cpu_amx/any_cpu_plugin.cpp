// cpu_amx without its demands on the CPU. Below AVX-512 oneDNN reads the same panels with its slow
// reference kernel, in f32, so all but the matrix unit itself runs on every machine.
#include "cpu_amx/backend.hpp"

namespace moe_router::cpu_amx {
namespace {

Machine any_machine(const kit::Device& device, bool /*automatic*/) {
  const bool has_bf16 = OneDnn::get().uses(dnnl_cpu_isa_avx512_core);
  return {simd::choose_isa(device), "any", {has_bf16, ""}};
}

}  // namespace
}  // namespace moe_router::cpu_amx

const moer_plugin* moer_get_plugin() {
  using namespace moe_router;
  return kit::plugin_table<cpu_amx::Backend<cpu_amx::any_machine>>();
}
