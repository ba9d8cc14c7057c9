#include "context.hpp"

#include "library.hpp"

namespace moe_router::cuda {
namespace {

constexpr int kOldestArchitecture = 80;  // the first with warp-wide integer reductions

struct Driver {
  Library library{"the NVIDIA driver", {"libcuda.so.1"}};
  MOER_IMPORT(error_text, cuGetErrorString);
  MOER_IMPORT(device_at, cuDeviceGet);
  MOER_IMPORT(retain_primary, cuDevicePrimaryCtxRetain);
  MOER_IMPORT(current, cuCtxGetCurrent);
  MOER_IMPORT(current_device, cuCtxGetDevice);
  MOER_IMPORT(push, cuCtxPushCurrent);
  MOER_IMPORT(pop, cuCtxPopCurrent);
  MOER_IMPORT(context_of, cuStreamGetCtx);
};

const Driver& driver() {
  static const Driver opened;
  return opened;
}

void check(CUresult status, const char* doing) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().error_text(status, &text);
  throw Error(status == CUDA_ERROR_OUT_OF_MEMORY ? MOER_OUT_OF_MEMORY : MOER_DEVICE_ERROR,
              std::string("CUDA failed while ") + doing + ": " +
                  (text != nullptr ? text : "error " + std::to_string(status)));
}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

int count_devices(int driver_version) {
  if (driver_version == 0) {
    throw Error(MOER_UNAVAILABLE, "no NVIDIA driver is installed, so there is no CUDA device");
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    throw Error(MOER_UNAVAILABLE, "the NVIDIA driver serves CUDA " + version_text(driver_version) +
                                      ", and this plugin was built with CUDA " +
                                      version_text(CUDART_VERSION));
  }
  if (status != cudaSuccess) {
    throw Error(MOER_UNAVAILABLE, std::string("the NVIDIA driver offers no CUDA device: ") +
                                      cudaGetErrorString(status));
  }
  return count;
}

// A CUdevice is the device's index.
int device_of(CUcontext context) {
  check(driver().push(context), "entering the caller's context");
  CUdevice device = 0;
  const CUresult status = driver().current_device(&device);
  driver().pop(&context);
  check(status, "asking for the context's device");
  return device;
}

// The default streams are those of whatever context is current.
bool has_own_context(cudaStream_t stream) {
  return stream != nullptr && stream != cudaStreamLegacy && stream != cudaStreamPerThread;
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw Error(status == cudaErrorMemoryAllocation ? MOER_OUT_OF_MEMORY : MOER_DEVICE_ERROR,
              std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

cudaStream_t stream_of(const moer_stream* stream) {
  if (stream == nullptr) return nullptr;
  const moer_stream given = kit::adopt(*stream, "moer_stream");
  if (given.kind != MOER_STREAM_CUDA) {
    throw Error(MOER_INVALID_ARGUMENT,
                "the stream's kind is " + std::to_string(given.kind) + ", wanted MOER_STREAM_CUDA");
  }
  return static_cast<cudaStream_t>(given.handle);
}

Gpu::Gpu(const kit::Device& wanted) {
  cudaStream_t stream = stream_of(wanted.stream());
  check(cudaDriverGetVersion(&driver_version), "asking for the driver's version");
  const int count = count_devices(driver_version);
  const std::string asked = "device cuda:" + std::to_string(wanted.index());
  if (wanted.index() >= count) {
    throw Error(MOER_UNAVAILABLE,
                asked + " does not exist: the driver offers " + std::to_string(count));
  }

  check(has_own_context(stream) ? driver().context_of(stream, &callers_context)
                                : driver().current(&callers_context),
        "asking for the caller's context");
  if (callers_context != nullptr) index = device_of(callers_context);
  if (wanted.index() >= 0 && wanted.index() != index) {
    if (has_own_context(stream)) {
      throw Error(MOER_INVALID_ARGUMENT, "the stream is on cuda:" + std::to_string(index) +
                                             ", but the config asks for " + asked);
    }
    index = static_cast<int>(wanted.index());
    callers_context = nullptr;
  }

  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "asking for the device's properties");
  name = properties.name;
  architecture = properties.major * 10 + properties.minor;
  if (architecture < kOldestArchitecture) {
    throw Error(MOER_UNAVAILABLE, "device cuda:" + std::to_string(index) + " (" + name +
                                      ") is sm_" + std::to_string(architecture) + ", wanted sm_" +
                                      std::to_string(kOldestArchitecture) + " or later");
  }
}

Context::Context(const Gpu& gpu) : handle_(gpu.callers_context) {
  if (handle_ != nullptr) return;
  CUdevice device = 0;
  check(driver().device_at(&device, gpu.index), "finding the device");
  // Never released, as in the CUDA runtime: the last release would free the caller's memory too.
  check(driver().retain_primary(&handle_, device), "starting the device's context");
}

Context::Scope::Scope(const Context& context) {
  CUcontext current = nullptr;
  check(driver().current(&current), "asking for the current context");
  if (current == context.handle_) return;
  check(driver().push(context.handle_), "entering the router's context");
  pushed_ = true;
}

Context::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().pop(&popped);
}

void* Context::allocate(uint64_t size) const {
  const Scope scope(*this);
  void* memory = nullptr;
  check(cudaMalloc(&memory, size), ("allocating " + std::to_string(size) + " bytes").c_str());
  return memory;
}

void Context::deallocate(void* memory) const noexcept {
  release([&] { cudaFree(memory); });
}

}  // namespace moe_router::cuda
