// The device and the context that a router belongs to, and memory in them.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "moe_router/kit/backend.hpp"

namespace moe_router::cuda {

// Throws if `status` is a failure. `doing` is such as "launching a kernel".
void check(cudaError_t status, const char* doing);

// Null for no stream; another device's kind of stream is refused.
cudaStream_t stream_of(const moer_stream* stream);

// The device that a config asks for. Finding it creates no context.
struct Gpu {
  explicit Gpu(const kit::Device& wanted);

  int index = 0;
  int architecture = 0;  // 90 for sm_90
  int driver_version = 0;
  std::string name;
  CUcontext callers_context = nullptr;  // null if the caller has none on this device
};

// While it lives, this thread may allocate, free, and wait for a stream of its own, without
// spoiling a graph that is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_), "relaxing the capture"); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

class Context {
 public:
  // The caller's context, or else the device's primary one.
  explicit Context(const Gpu& gpu);

  // Makes the context current on this thread, and then leaves the thread as it was. cudaSetDevice
  // could not: going back to a device that the caller never used would start a context there.
  class Scope {
   public:
    explicit Scope(const Context& context);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    bool pushed_ = false;
  };

  // For destructors, which a garbage collector may run on any thread and during a capture. It fails
  // only once the driver has shut down, which frees everything.
  template <class Free>
  void release(Free free) const noexcept {
    kit::guarded(nullptr, [&] {
      const Scope scope(*this);
      const RelaxedCapture relaxed;
      free();
    });
  }

  [[nodiscard]] void* allocate(uint64_t size) const;
  void deallocate(void* memory) const noexcept;

  [[nodiscard]] std::shared_ptr<void> buffer(uint64_t size) const {
    return {allocate(size), [context = *this](void* memory) { context.deallocate(memory); }};
  }

 private:
  CUcontext handle_;
};

}  // namespace moe_router::cuda
