// Devices, contexts, memory, streams and graphs.
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "device.hpp"

struct CUctx_st {
  int device;
  int major, minor;
};
struct CUgraph_st {
  std::vector<std::function<void()>> nodes;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
  CUcontext context;
  CUgraph capture = nullptr;
};

namespace moe_router::test::simulated {
namespace {

CUctx_st contexts[] = {{0, 9, 0}, {1, 8, 0}, {2, 7, 5}};
thread_local std::vector<CUcontext> context_stack;
std::atomic<int> captures;
std::atomic<bool> spoiled;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

std::mutex memory_lock;
std::map<const char*, size_t, std::greater<>> allocations;

// As in the runtime, a call that needs a context takes device 0's if the thread has none.
CUcontext context_in_use() {
  if (context_stack.empty()) context_stack.push_back(&contexts[0]);
  return context_stack.back();
}

template <class Handle>
cudaError_t destroy(Handle* handle) {
  delete handle;
  return cudaSuccess;
}

}  // namespace

Counts& counts() {
  static Counts all;
  return all;
}

Faults& faults() {
  static Faults all;
  return all;
}

void* device_samples() {
  // Threads that create routers at once write the same values, which only a GPU may.
  thread_local uint32_t samples[1024];
  return samples;
}

int current_device() { return context_stack.empty() ? -1 : context_stack.back()->device; }

bool spares_captures() {
  if (captures == 0 || capture_mode == cudaStreamCaptureModeRelaxed) return true;
  spoiled = true;
  return false;
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  CUcontext context = context_in_use();
  if (stream == nullptr && captures > 0) return cudaErrorStreamCaptureImplicit;
  if (stream != nullptr && stream->context != context) return cudaErrorInvalidResourceHandle;
  if (stream != nullptr && stream->capture != nullptr) {
    stream->capture->nodes.push_back(std::move(work));
  } else {
    work();
  }
  return cudaSuccess;
}

bool is_device_memory(const void* start, size_t size) {
  const std::lock_guard lock(memory_lock);
  const auto* first = static_cast<const char*>(start);
  const auto block = allocations.lower_bound(first);
  return block != allocations.end() && first + size <= block->first + block->second;
}

// The definitions keep their own names for CUDA's parameters.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "a simulated driver error";
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device();
  return *device < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = stream->context;
  return CUDA_SUCCESS;
}

const char* cudaGetErrorString(cudaError_t error) {
  thread_local char text[40];
  std::snprintf(text, sizeof(text), "simulated error %d", error);
  return text;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
  *count = std::size(contexts);
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  std::snprintf(properties->name, sizeof(properties->name), "a simulated GPU");
  properties->major = contexts[device].major;
  properties->minor = contexts[device].minor;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  context_in_use();
  context_stack.back() = &contexts[device];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t size) {
  context_in_use();
  if (!spares_captures()) return cudaErrorStreamCaptureUnsupported;
  if (posix_memalign(memory, 256, size) != 0) return cudaErrorMemoryAllocation;
  std::memset(*memory, 0xFF, size);  // NaN in every float type
  ++counts().allocations;
  const std::lock_guard lock(memory_lock);
  allocations[static_cast<char*>(*memory)] = size;
  return cudaSuccess;
}
cudaError_t cudaFree(void* memory) {
  context_in_use();
  if (!spares_captures()) return cudaErrorStreamCaptureUnsupported;
  const std::lock_guard lock(memory_lock);
  counts().frees += static_cast<int>(allocations.erase(static_cast<char*>(memory)));
  std::free(memory);
  return cudaSuccess;
}
cudaError_t cudaGetSymbolAddress(void** address, const void* symbol) {
  *address = const_cast<void*>(symbol);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (from != device_samples() &&
      !is_device_memory(kind == cudaMemcpyHostToDevice ? to : from, size)) {
    return cudaErrorInvalidValue;
  }
  return enqueue(stream, [=] { std::memcpy(to, from, size); });
}
cudaError_t cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t stream) {
  if (!is_device_memory(memory, size)) return cudaErrorInvalidValue;
  return enqueue(stream, [=] { std::memset(memory, value, size); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = new CUstream_st{context_in_use()};
  return cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  context_in_use();
  ++counts().waits;
  const bool captured = stream != nullptr ? stream->capture != nullptr : captures > 0;
  return spares_captures() && !captured ? cudaSuccess : cudaErrorStreamCaptureUnsupported;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  stream->capture = new CUgraph_st;
  ++captures;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = std::exchange(stream->capture, nullptr);
  --captures;
  if (!spoiled.exchange(false)) return cudaSuccess;
  destroy(std::exchange(*graph, nullptr));
  return cudaErrorStreamCaptureInvalidated;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return enqueue(stream, [=] {
    for (const auto& node : executable->nodes) node();
  });
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return destroy(executable); }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace moe_router::test::simulated
