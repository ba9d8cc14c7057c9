#include "gpu/stand_in.hpp"

#include <array>
#include <stdexcept>
#include <string>
#include <vector>

#include "moe_router/kit/float_mode.hpp"

namespace moe_router::test {
namespace {

template <int kWidth, class Kernel>
void run_kernel(const StandInBlock<kWidth>& block, const void* job) {
  Kernel::run(block, *static_cast<const typename Kernel::Job*>(job));
}

template <int kWidth, class... Kernels>
constexpr auto table_of(simt::KernelList<Kernels...> /*list*/) {
  return std::array{&run_kernel<kWidth, Kernels>...};
}

// Fibers are slow to make, so a thread keeps its own.
thread_local Threads threads;
thread_local bool backwards = false;

template <int kWidth>
void run_blocks(int kernel, const simt::Grid& grid, const void* job) {
  static constexpr auto kKernels = table_of<kWidth>(simt::AllKernels{});
  static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= simt::kSharedAlignment);
  std::vector<uint32_t> shared(grid.shared_words);
  backwards = !backwards;
  for (int64_t done = 0; done < grid.blocks; ++done) {
    const auto block = static_cast<int>(backwards ? grid.blocks - 1 - done : done);
    std::ranges::fill(shared, backwards == (done % 2 == 0) ? 0xFFC0DE01U : 0x00000003U);
    threads.run(grid.threads, kWidth, [&](int thread) {
      kKernels.at(kernel)({threads, grid, shared.data(), block, thread}, job);
    });
  }
}

}  // namespace

void run_on_stand_in(int width, int kernel, const simt::Grid& grid, const void* job) {
  if (grid.blocks < 1 || grid.blocks > simt::kPortableMaxBlocks || grid.threads < 1 ||
      grid.threads > simt::kMaxThreads || grid.threads % width != 0 ||
      grid.shared_words > simt::kMaxSharedWords) {
    throw std::logic_error("no device takes " + std::to_string(grid.blocks) + " blocks of " +
                           std::to_string(grid.threads) + " threads and " +
                           std::to_string(grid.shared_words) + " shared words");
  }
  const kit::StandardFloatMode mode;
  (width == 16 ? run_blocks<16> : run_blocks<32>)(kernel, grid, job);
}

}  // namespace moe_router::test
