#pragma once

#include "gpu/checks.hpp"
#include "gpu/stand_in.hpp"

namespace moe_router::test {

inline Subject stand_in(int width) {
  return {open_plugin(MOER_STAND_IN_PLUGIN), {{"width", std::to_string(width)}}};
}

}  // namespace moe_router::test
