#include "driver/plugin_target.hpp"

#include <algorithm>

#include "moe_router/kit/structs.hpp"

namespace moe_router::conformance {
namespace {

using Backend = std::shared_ptr<moer_backend>;

template <class Use>
auto with_device_args(const DeviceChoice& device, Use use) {
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : device.options) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  return use(moer_device_args{sizeof(moer_device_args), device.index, device.stream,
                              std::ssize(keys), keys.data(), values.data(),
                              device.exact_gate ? MOER_DEVICE_EXACT_GATE : 0, 0});
}

DeviceMemory memory_of(const moer_plugin& plugin, const Backend& backend,
                       const moer_stream* stream) {
  auto info = kit::sized<moer_backend_info>();
  plugin.describe(backend.get(), &info);
  if ((info.flags & MOER_INFO_HOST_MEMORY) != 0) return {};
  return {[=](uint64_t size) {
            void* memory = nullptr;
            kit::call(plugin.allocate, backend.get(), size, &memory);
            return std::shared_ptr<void>(memory,
                                         [=](void* old) { plugin.deallocate(backend.get(), old); });
          },
          [=](void* to, const void* from, uint64_t size, moer_copy_direction direction) {
            kit::call(plugin.copy, backend.get(), to, from, size, direction, stream);
          }};
}

}  // namespace

kit::Served probe_backend(const moer_plugin& plugin, const DeviceChoice& device) {
  return with_device_args(device, [&](const moer_device_args& device_args) {
    auto args = kit::sized<moer_probe_args>();
    args.device = &device_args;
    kit::call(plugin.probe, &args);
    const moer_uses understood = args.serves_settings != 0 ? ~moer_uses{0} : kit::kAllUses;
    return kit::Served{args.serves & understood, args.serves_settings};
  });
}

Backend create_backend(const moer_plugin& plugin, const DeviceChoice& device,
                       const moer_routing& routing, moer_uses uses) {
  return with_device_args(device, [&](const moer_device_args& device_args) {
    moer_create_args args{sizeof(args), &device_args, &routing, uses, nullptr};
    kit::call(plugin.create, &args);
    return Backend(args.backend, plugin.destroy);
  });
}

Target backend_target(const moer_plugin& plugin, const Backend& backend,
                      const moer_stream* stream) {
  Target target{.memory = memory_of(plugin, backend, stream), .stream = stream};
  kit::for_each_operation([&]<class Args>(const Args& blank) {
    target.function_for(blank) = [=](const Args& args) {
      // As the host does, it leaves out a call that has nothing to write.
      const auto* row = main_output<Args>();
      const moer_tensor* output = row != nullptr ? args.*row->member : nullptr;
      if (output != nullptr && std::count(output->shape, output->shape + output->rank, 0) > 0)
        return;
      kit::call(plugin.*kit::Operation<Args>::kSlot, backend.get(), &args);
    };
  });
  target.call_workspace = [=](moer_call_workspace_args& args) {
    kit::call(plugin.call_workspace, backend.get(), &args);
  };
  target.plan_workspace = [=](moer_plan_size_args& args) {
    kit::call(plugin.plan_workspace, backend.get(), &args);
  };
  target.workspace = [=](moer_workspace_args& args) {
    kit::call(plugin.workspace, backend.get(), &args);
  };
  target.prepare_gate = [=](const moer_gate_args& args) {
    moer_gate* gate = nullptr;
    kit::call(plugin.prepare_gate, backend.get(), &args, &gate);
    return std::shared_ptr<moer_gate>(
        gate, [=](moer_gate* old) { plugin.destroy_gate(backend.get(), old); });
  };
  target.refresh_gate = [=](moer_gate* gate, const moer_gate_args& args) {
    kit::call(plugin.refresh_gate, backend.get(), gate, &args);
  };
  if (plugin.synchronize != nullptr) {
    target.synchronize = [=] { kit::call(plugin.synchronize, backend.get(), stream); };
  }
  return target;
}

}  // namespace moe_router::conformance
