// The C API with RAII and exceptions. router.h documents each call; failures throw Error.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "moe_router/kit/operations.hpp"
#include "moe_router/kit/structs.hpp"
#include "moe_router/router.h"

namespace moe_router {

using kit::sized;

// A matrix; the default row_stride is its width.
inline moer_tensor matrix(const void* data, moer_dtype dtype, int64_t rows, int64_t columns,
                          int64_t row_stride = -1) {
  return {sizeof(moer_tensor),
          const_cast<void*>(data),
          dtype,
          2,
          {rows, columns},
          row_stride == -1 ? columns : row_stride};
}

inline moer_tensor vector(const void* data, moer_dtype dtype, int64_t size, int64_t stride = 1) {
  return {sizeof(moer_tensor), const_cast<void*>(data), dtype, 1, {size, 0}, stride};
}

// Dense matrices, one for each expert. A 4-bit type has half as many columns as inputs.
inline moer_stack stack(const void* data, moer_dtype dtype, int64_t experts, int64_t rows,
                        int64_t columns) {
  return {data, dtype, 3, {experts, rows, columns}, {rows * columns, columns, 1}};
}

inline moer_routing default_routing() {
  auto routing = sized<moer_routing>();
  moer_routing_defaults(&routing);
  return routing;
}

namespace detail {

using kit::call;

template <auto Destroy>
struct Deleter {
  template <class Handle>
  void operator()(Handle* handle) const noexcept {
    Destroy(handle);
  }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<Handle, Deleter<Destroy>>;

template <class Handle, auto Destroy, class Function, class... Arguments>
Owned<Handle, Destroy> make(Function function, Arguments... arguments) {
  Handle* handle = nullptr;
  call(function, arguments..., &handle);
  return Owned<Handle, Destroy>(handle);
}

}  // namespace detail

class Config {
 public:
  Config() : handle_(detail::make<moer_config, moer_config_destroy>(moer_config_create)) {}
  explicit Config(const std::filesystem::path& path) : Config() { load(path); }
  explicit Config(const moer_routing& routing) : Config() { set_routing(routing); }

  Config& load(const std::filesystem::path& path) { return change(moer_config_load, path.c_str()); }
  Config& parse(std::string_view yaml, const std::string& origin = "config") {
    return change(moer_config_parse, yaml.data(), yaml.size(), origin.c_str());
  }
  Config& parse_model(std::string_view json, const std::string& origin = "config.json") {
    return change(moer_config_parse_model, json.data(), json.size(), origin.c_str());
  }
  Config& set(const std::string& key, const std::string& value) {
    return change(moer_config_set, key.c_str(), value.c_str());
  }
  Config& set_routing(const moer_routing& routing) {
    return change(moer_config_set_routing, &routing);
  }
  Config& add_plugin_dir(const std::filesystem::path& path) {
    return change(moer_config_add_plugin_dir, path.c_str());
  }

  [[nodiscard]] moer_routing routing() const {
    auto routing = sized<moer_routing>();
    detail::call(moer_config_routing, get(), &routing);
    return routing;
  }
  [[nodiscard]] std::string describe() const {
    return detail::make<char, moer_text_destroy>(moer_config_describe, get()).get();
  }
  [[nodiscard]] std::string list_backends(bool probe) const {
    return detail::make<char, moer_text_destroy>(moer_list_backends, get(), probe ? 1 : 0).get();
  }
  [[nodiscard]] const moer_config* get() const noexcept { return handle_.get(); }

 private:
  template <class Function, class... Arguments>
  Config& change(Function function, Arguments... arguments) {
    detail::call(function, handle_.get(), arguments...);
    return *this;
  }

  detail::Owned<moer_config, moer_config_destroy> handle_;
};

class Router {
 public:
  explicit Router(const Config& config, const moer_stream* stream = nullptr)
      : handle_(detail::make<moer_router, moer_router_destroy>(moer_router_create, config.get(),
                                                               stream)) {}

  [[nodiscard]] const moer_routing& routing() const { return *moer_router_routing(get()); }
  [[nodiscard]] moer_uses uses() const { return moer_router_uses(get()); }
  [[nodiscard]] moer_uses serves() const { return moer_router_serves(get()); }
  void require(moer_uses wanted) const { detail::call(moer_router_require, get(), wanted); }
  [[nodiscard]] const moer_backend_info& backend_info() const {
    return *moer_router_backend_info(get());
  }
  [[nodiscard]] std::string_view describe() const { return moer_router_describe(get()); }

  // Each operation has a method of its name, such as route(args), and overloads of run(args) and
  // workspace_for(args), whose answer is in `size` and `alignment`.
#define MOER_METHODS(name)                                                                     \
  void name(const moer_##name##_args& args) const { detail::call(moer_##name, get(), &args); } \
  void run(const moer_##name##_args& args) const { name(args); }                               \
  [[nodiscard]] moer_call_workspace_args workspace_for(const moer_##name##_args& args) const { \
    return workspace_for(#name, &args);                                                        \
  }
  MOER_FOR_EACH_OPERATION(MOER_METHODS)
#undef MOER_METHODS

  // The answer is in `size` and `alignment`.
  [[nodiscard]] moer_workspace_args workspace(int64_t max_tokens, const moer_gate* gate = nullptr,
                                              const moer_thread_pool* pool = nullptr,
                                              const moer_tensor* gate_weight = nullptr) const {
    moer_workspace_args args{sizeof(args), max_tokens, gate, pool, 0, 0, gate_weight};
    detail::call(moer_router_workspace, get(), &args);
    return args;
  }

  // The answer is in `num_rows`, `workspace_size` and `workspace_alignment`.
  [[nodiscard]] moer_plan_size_args plan_sizes(int64_t num_slots, int64_t block_size = 1,
                                               int64_t num_experts = 0,
                                               moer_empty_slots empty_slots = MOER_EMPTY_SLOTS_DROP,
                                               const moer_thread_pool* pool = nullptr) const {
    moer_plan_size_args args{sizeof(args), num_slots, num_experts, block_size, empty_slots,
                             pool,         0,         0,           0};
    detail::call(moer_plan_sizes, get(), &args);
    return args;
  }

  void synchronize(const moer_stream* stream = nullptr) const {
    detail::call(moer_device_synchronize, get(), stream);
  }
  [[nodiscard]] const moer_router* get() const noexcept { return handle_.get(); }

 private:
  moer_call_workspace_args workspace_for(const char* operation, const void* call) const {
    moer_call_workspace_args args{sizeof(args), operation, call, 0, 0};
    detail::call(moer_call_workspace, get(), &args);
    return args;
  }

  detail::Owned<moer_router, moer_router_destroy> handle_;
};

class Gate {
 public:
  Gate(const Router& router, const moer_tensor& weight, const moer_tensor* bias = nullptr,
       const moer_stream* stream = nullptr) {
    const moer_gate_args args{sizeof(args), &weight, bias, stream};
    handle_ = detail::make<moer_gate, moer_gate_destroy>(moer_gate_prepare, router.get(), &args);
  }

  void refresh(const moer_tensor& weight, const moer_tensor* bias = nullptr,
               const moer_stream* stream = nullptr) {
    const moer_gate_args args{sizeof(args), &weight, bias, stream};
    detail::call(moer_gate_refresh, handle_.get(), &args);
  }
  [[nodiscard]] const moer_gate* get() const noexcept { return handle_.get(); }

 private:
  detail::Owned<moer_gate, moer_gate_destroy> handle_;
};

// Memory on a router's device, fit for tensors and workspaces. It must not outlive the router.
class DeviceBuffer {
 public:
  DeviceBuffer(const Router& router, uint64_t size)
      : memory_(nullptr, {router.get()}), size_(size) {
    void* memory = nullptr;
    detail::call(moer_device_allocate, router.get(), size, &memory);
    memory_.reset(memory);
  }

  // Both copy size() bytes.
  void upload(const void* from, const moer_stream* stream = nullptr) {
    detail::call(moer_device_copy, router(), data(), from, size_, MOER_COPY_TO_DEVICE, stream);
  }
  void download(void* to, const moer_stream* stream = nullptr) const {
    detail::call(moer_device_copy, router(), to, data(), size_, MOER_COPY_TO_HOST, stream);
  }
  [[nodiscard]] void* data() const noexcept { return memory_.get(); }
  [[nodiscard]] uint64_t size() const noexcept { return size_; }

 private:
  struct Deallocate {
    const moer_router* router;
    void operator()(void* memory) const noexcept { moer_device_deallocate(router, memory); }
  };
  [[nodiscard]] const moer_router* router() const noexcept { return memory_.get_deleter().router; }

  std::unique_ptr<void, Deallocate> memory_;
  uint64_t size_;
};

}  // namespace moe_router
