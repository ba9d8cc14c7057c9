#include "arithmetic.hpp"

#include "queue.hpp"

namespace moe_router::cuda {

void require_exact_arithmetic(const Gpu& gpu) {
  constexpr const char* kDoing = "checking the device's arithmetic";
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), kDoing);
  const std::shared_ptr<CUstream_st> owner(stream, cudaStreamDestroy);
  void* memory = nullptr;
  check(cudaGetSymbolAddress(&memory, samples_symbol()), kDoing);

  const Queue queue(stream, false);
  queue.load<simt::SampleArithmetic>();
  simt::require_exact_arithmetic(queue, gpu.name, memory, [&](simt::ArithmeticSamples& samples) {
    check(cudaMemcpyAsync(samples.data(), memory, sizeof(samples), cudaMemcpyDeviceToHost, stream),
          kDoing);
    check(cudaStreamSynchronize(stream), kDoing);
  });
}

}  // namespace moe_router::cuda
