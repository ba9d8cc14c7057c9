// A backend for a device with its own memory and streams. docs/backends.md is the guide.
#include "moe_router/kit/backend.hpp"

#include "driver.hpp"
#include "kernel.hpp"
#include "moe_router/kit/batch.hpp"

namespace acme {
namespace {

using moe_router::Error;

// What callers put in a moer_stream whose handle is a driver::Stream. Choose your own.
constexpr moer_stream_kind kStreamKind = MOER_STREAM_VENDOR + 0xAC;

// Each block takes every so-manyth token, so no batch is too long for a launch.
constexpr int64_t kMaxBlocks = 64;

driver::Stream stream_of(const moer_stream* stream) {
  if (stream == nullptr) return nullptr;
  if (stream->kind == kStreamKind) return stream->handle;
  throw Error(MOER_INVALID_ARGUMENT, "stream: kind is " + std::to_string(stream->kind) +
                                         ", wanted acme's, " + std::to_string(kStreamKind));
}

void check_device(const kit::Device& device) {
  device.allow_only({});
  stream_of(device.stream());
  if (device.index() < driver::device_count()) return;
  throw Error(MOER_UNAVAILABLE, "device is acme:" + std::to_string(device.index()) +
                                    ", but there are " + std::to_string(driver::device_count()) +
                                    " acme devices");
}

// Threads share it, so nothing in it changes after the constructor.
class Backend {
 public:
  static constexpr const char* kName = "acme";
  static constexpr const char* kDevice = "acme";
  // The kit refuses whatever is not listed. Add one bit at a time, and run the suite after each.
  static constexpr kit::Served kServes{MOER_USE_EXPERT_SCALE | MOER_USE_FORCED_IDS |
                                       MOER_USE_TOKEN_TABLE | MOER_USE_PLACEMENT |
                                       MOER_USE_NUM_VALID_TOKENS | MOER_USE_PADDING_MASK |
                                       MOER_USE_LOGICAL_IDS | MOER_USE_PACKED | MOER_USE_I64_IDS};

  static moer_uses probe(const kit::Device& device, bool /*automatic*/) {
    check_device(device);
    return kServes.uses;
  }

  // Load or compile kernels here: whatever can fail must fail now.
  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : routing_(routing) {
    check_device(device);
  }

  // Without MOER_INFO_HOST_MEMORY, tensors and the workspace are the device's memory.
  [[nodiscard]] static moer_backend_info describe() noexcept {
    return {sizeof(moer_backend_info), "acme_1", "Acme One", 0};
  }

  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& args) const {
    const int64_t floats = std::min(args.max_tokens, kMaxBlocks) * scratch_floats(routing_);
    return {floats * sizeof(float), alignof(float)};
  }

  // The structs last only for the call, so the kernel takes its batch by value.
  void route(const moer_route_args& args) const {
    const kit::Batch batch = kit::batch_of(routing_, args);
    const int64_t blocks = std::min(batch.tokens, kMaxBlocks);
    const int64_t floats = scratch_floats(routing_);
    auto* scratch = static_cast<float*>(args.workspace);
    driver::launch(stream_of(args.stream), blocks, [=](int64_t block) {
      for (int64_t token = block; token < batch.tokens; token += blocks) {
        Token(batch, token).route(scratch + block * floats);
      }
    });
  }

  // Through these four, `conformance`, `route` and `bench` drive the device.
  [[nodiscard]] static void* allocate(uint64_t size) { return driver::allocate(size); }
  static void deallocate(void* memory) noexcept { driver::deallocate(memory); }
  static void copy(void* to, const void* from, uint64_t size, moer_copy_direction /*direction*/,
                   const moer_stream* stream) {
    driver::copy(stream_of(stream), to, from, size);
    synchronize(stream);
  }
  static void synchronize(const moer_stream* stream) { driver::synchronize(stream_of(stream)); }

 private:
  moer_routing routing_;
};

}  // namespace
}  // namespace acme

const moer_plugin* moer_get_plugin() { return moe_router::kit::plugin_table<acme::Backend>(); }
