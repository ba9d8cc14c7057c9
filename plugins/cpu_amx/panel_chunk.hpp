// AMX as the matrix unit of the experts' GEMMs.
#pragma once

#include "cpu/gemm/gemm.hpp"

namespace moe_router::cpu_amx {

// Linux must have granted AMX.
void multiply_panel_chunk(const gemm::PanelChunk& chunk);

}  // namespace moe_router::cpu_amx
