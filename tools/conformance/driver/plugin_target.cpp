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
            call_slot(plugin.allocate, backend.get(), size, &memory);
            return std::shared_ptr<void>(memory,
                                         [=](void* old) { plugin.deallocate(backend.get(), old); });
          },
          [=](void* to, const void* from, uint64_t size, moer_copy_direction direction) {
            call_slot(plugin.copy, backend.get(), to, from, size, direction, stream);
          }};
}

}  // namespace

kit::Served probe_backend(const moer_plugin& plugin, const DeviceChoice& device) {
  return with_device_args(device, [&](const moer_device_args& device_args) {
    auto args = kit::sized<moer_probe_args>();
    args.device = &device_args;
    call_slot(plugin.probe, &args);
    const moer_uses understood = args.serves_settings != 0 ? ~moer_uses{0} : kit::kAllUses;
    return kit::Served{args.serves & understood, args.serves_settings};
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
  kit::for_each_operation([&]<class Args>(const Args& blank) {
    target.function_for(blank) = [=](const Args& args) {
      // As the host does, it leaves out a call that has nothing to write.
      const auto* row = main_output<Args>();
      const moer_tensor* output = row != nullptr ? args.*row->member : nullptr;
      if (output != nullptr && (output->shape[0] == 0 || output->shape[1] == 0)) return;
      call_slot(plugin.*kit::Operation<Args>::kSlot, backend.get(), &args);
    };
  });
  target.call_workspace = [=](moer_call_workspace_args& args) {
    call_slot(plugin.call_workspace, backend.get(), &args);
  };
  target.plan_workspace = [=](moer_plan_size_args& args) {
    call_slot(plugin.plan_workspace, backend.get(), &args);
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
