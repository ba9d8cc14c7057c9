#include "driver/plugin_target.hpp"

#include "moe_router/kit/structs.hpp"

namespace moe_router::conformance {
namespace {

using Backend = std::shared_ptr<moer_backend>;

template <class Slot, class... Arguments>
void call_slot(Slot slot, Arguments... arguments) {
  std::string message(1024, '\0');
  moer_error error{sizeof(error), message.data(), message.size()};
  if (const moer_status status = slot(arguments..., &error); status != MOER_OK) {
    throw Error(status, message.substr(0, message.find('\0')));
  }
}

template <class Use>
auto with_device_args(const DeviceChoice& device, Use use) {
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : device.options) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  return use(moer_device_args{sizeof(moer_device_args), device.index, device.stream,
                              std::ssize(keys), keys.data(), values.data(), 0, 0});
}

DeviceMemory memory_of(const moer_plugin& plugin, const Backend& backend,
                       const moer_stream* stream) {
  auto info = kit::sized<moer_backend_info>();
  plugin.describe(backend.get(), &info);
  if ((info.flags & MOER_INFO_HOST_MEMORY) != 0) return {};
  return {[=](uint64_t size) {
            void* memory = nullptr;
            call_slot(plugin.allocate, backend.get(), size, &memory);
            return std::shared_ptr<void>(memory,
                                         [=](void* old) { plugin.deallocate(backend.get(), old); });
          },
          [=](void* to, const void* from, uint64_t size, moer_copy_direction direction) {
            call_slot(plugin.copy, backend.get(), to, from, size, direction, stream);
          }};
}

}  // namespace

Target plugin_target(const moer_plugin& plugin, const Case& test, const BackendOptions& options,
                     const moer_stream* stream) {
  return backend_target(
      plugin, create_backend(plugin, {options, stream}, test.routing, test.uses()), stream);
}

moer_uses probe_backend(const moer_plugin& plugin, const DeviceChoice& device) {
  return with_device_args(device, [&](const moer_device_args& device_args) {
    moer_probe_args args{sizeof(args), &device_args, 0, 0, 0};
    call_slot(plugin.probe, &args);
    return args.serves;
  });
}

Backend create_backend(const moer_plugin& plugin, const DeviceChoice& device,
                       const moer_routing& routing, moer_uses uses) {
  return with_device_args(device, [&](const moer_device_args& device_args) {
    moer_create_args args{sizeof(args), &device_args, &routing, uses, nullptr};
    call_slot(plugin.create, &args);
    return Backend(args.backend, plugin.destroy);
  });
}

Target backend_target(const moer_plugin& plugin, const Backend& backend,
                      const moer_stream* stream) {
  Target target{.memory = memory_of(plugin, backend, stream), .stream = stream};
  target.route = [=](const moer_route_args& args) {
    // As the host does.
    if (args.weights->shape[0] > 0) call_slot(plugin.route, backend.get(), &args);
  };
  target.workspace = [=](moer_workspace_args& args) {
    call_slot(plugin.workspace, backend.get(), &args);
  };
  target.prepare_gate = [=](const moer_gate_args& args) {
    moer_gate* gate = nullptr;
    call_slot(plugin.prepare_gate, backend.get(), &args, &gate);
    return std::shared_ptr<moer_gate>(
        gate, [=](moer_gate* old) { plugin.destroy_gate(backend.get(), old); });
  };
  target.refresh_gate = [=](moer_gate* gate, const moer_gate_args& args) {
    call_slot(plugin.refresh_gate, backend.get(), gate, &args);
  };
  if (plugin.synchronize != nullptr) {
    target.synchronize = [=] { call_slot(plugin.synchronize, backend.get(), stream); };
  }
  return target;
}

}  // namespace moe_router::conformance
