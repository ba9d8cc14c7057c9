#pragma once

#include <vector>

#include "gpu/stand_in.hpp"

namespace moe_router::test {

struct Launch {
  int kernel;  // in simt::AllKernels
  simt::Grid grid;

  template <class Kernel>
  [[nodiscard]] bool is() const {
    return kernel == simt::AllKernels::index_of<Kernel>();
  }
};

// Notes each launch, and runs none.
struct CountingQueue : StandInQueue<32> {
  mutable std::vector<Launch> launches;

  template <class Kernel>
  void launch(const simt::Grid& grid, const typename Kernel::Job& /*job*/) const {
    launches.push_back({simt::AllKernels::index_of<Kernel>(), grid});
  }
};

}  // namespace moe_router::test
