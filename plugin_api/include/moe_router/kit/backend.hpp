// Turns a C++ class into a plugin's table. The class throws moe_router::Error to refuse, and has:
//
//   static constexpr const char* kName, kDevice;
//   static constexpr kit::Served kServes;
//   static moer_uses probe(const kit::Device&, bool automatic);  // what it serves on this device
//   Backend(const kit::Device&, const moer_routing&, moer_uses);
//   moer_backend_info describe() const noexcept;
//   kit::WorkspaceNeed workspace(const moer_workspace_args&) const;
//   void route(const moer_route_args&) const;
//
// To serve a gate, it adds a type Gate, which kit::gate_of<Gate> finds in a call, and:
//
//   std::unique_ptr<Gate> prepare_gate(const moer_gate_args&) const;
//   void refresh_gate(Gate&, const moer_gate_args&) const;
//
// Each further operation that it serves is a method:
//
//   void logits(const moer_logits_args&) const;
//   kit::WorkspaceNeed plan_workspace(const moer_plan_size_args&) const;
//   void plan(const moer_plan_args&) const;
//   void permute(const moer_permute_args&) const;
//   void combine(const moer_combine_args&) const;
//   kit::WorkspaceNeed experts_workspace(const moer_experts_args&) const;
//   void experts(const moer_experts_args&) const;
//
// A device with its own memory adds:
//
//   void* allocate(uint64_t size) const;
//   void deallocate(void*) const noexcept;
//   void copy(void* to, const void* from, uint64_t, moer_copy_direction, const moer_stream*) const;
//   void synchronize(const moer_stream*) const;
#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "moe_router/kit/served.hpp"
#include "moe_router/kit/structs.hpp"
#include "moe_router/plugin.h"

namespace moe_router::kit {

struct WorkspaceNeed {
  uint64_t size = 0;
  uint64_t alignment = 1;
};

// The device and options that a config asks for. It borrows from the call.
class Device {
 public:
  explicit Device(const moer_device_args& args) : args_(adopt(args, "moer_device_args")) {}

  [[nodiscard]] int64_t index() const { return args_.device_index; }
  [[nodiscard]] const moer_stream* stream() const { return args_.stream; }
  [[nodiscard]] bool exact_gate() const { return (args_.flags & MOER_DEVICE_EXACT_GATE) != 0; }

  // Whether the config lists `uses`. If not, the router gets all that the backend serves.
  [[nodiscard]] bool uses_named() const { return (args_.flags & MOER_DEVICE_USES_NAMED) != 0; }
  [[nodiscard]] bool may_use(moer_uses any_of) const {
    return !uses_named() || (args_.named_uses & any_of) != 0;
  }

  [[nodiscard]] std::optional<std::string_view> option(std::string_view key) const {
    for (int64_t i = 0; i < args_.num_options; ++i) {
      if (key == args_.option_keys[i]) return args_.option_values[i];
    }
    return std::nullopt;
  }

  // The host spells every YAML boolean as true or false.
  [[nodiscard]] bool flag(std::string_view key) const {
    const std::string_view value = option(key).value_or("false");
    if (value == "true" || value == "false") return value == "true";
    throw Error(MOER_INVALID_ARGUMENT, "backend_options." + std::string(key) + " is " +
                                           std::string(value) + ", wanted true or false");
  }

  void allow_only(std::initializer_list<std::string_view> known) const {
    for (int64_t i = 0; i < args_.num_options; ++i) {
      const std::string key = args_.option_keys[i];
      if (std::find(known.begin(), known.end(), key) != known.end()) continue;
      std::string wanted;
      for (const std::string_view name : known)
        wanted.append(wanted.empty() ? "" : ", ").append(name);
      throw Error(MOER_INVALID_ARGUMENT, "backend_options." + key +
                                             " is unknown; this backend takes " +
                                             (wanted.empty() ? "no options" : wanted));
    }
  }

 private:
  moer_device_args args_;
};

template <class Gate>
const Gate* gate_of(const moer_gate* gate) {
  return reinterpret_cast<const Gate*>(gate);
}

namespace detail {

template <class Backend>
const Backend& self(const moer_backend* backend) {
  return *reinterpret_cast<const Backend*>(backend);
}

template <class Backend>
constexpr Served served_by() {
  static_assert(
      requires { Served{Backend::kServes.uses}; },
      "a backend lists what it serves in `static constexpr kit::Served kServes`");
  return Backend::kServes | Served{};
}

// A class gets only the slots that it names, so a method that merely has such a name is left alone.
template <class Backend, class Args>
constexpr bool kServesOperation = (kOwnUse<Args> & ~served_by<Backend>().uses) == 0;

template <class Backend, class Args>
moer_status run_operation(const moer_backend* backend, const Args* args, moer_error* error) {
  using Op = Operation<Args>;
  return guarded(error, [&] {
    if (args->struct_size == sizeof(Args)) return Op::run(self<Backend>(backend), *args);
    Op::run(self<Backend>(backend), adopt(*args, Op::kArgsName));
  });
}

template <class Backend>
moer_status call_workspace(const moer_backend* backend, moer_call_workspace_args* args,
                           moer_error* error) {
  return guarded(error, [&] {
    const std::string_view name = adopt(*args, "moer_call_workspace_args").operation;
    const bool known = any_operation([&]<class Args>(const Args& /*blank*/) {
      using Op = Operation<Args>;
      if constexpr (Op::kWorkspace == WorkspaceSlot::kCall && kServesOperation<Backend, Args>) {
        if (name == Op::kName) {
          const WorkspaceNeed need = Op::need(
              self<Backend>(backend), adopt(*static_cast<const Args*>(args->call), Op::kArgsName));
          args->size = need.size;
          args->alignment = need.alignment;
          return true;
        }
      }
      return false;
    });
    if (!known) throw Error(MOER_UNSUPPORTED, "does not size a workspace for " + std::string(name));
  });
}

template <class Backend>
void add_core_slots(moer_plugin& table) {
  table.probe = [](moer_probe_args* args, moer_error* error) {
    return guarded(error, [&] {
      const bool automatic = (adopt(*args, "moer_probe_args").flags & MOER_PROBE_AUTOMATIC) != 0;
      args->serves = Backend::probe(Device(*args->device), automatic) & served_by<Backend>().uses;
      if (args->struct_size > offsetof(moer_probe_args, serves_settings)) {
        args->serves_settings = served_by<Backend>().settings;
      }
    });
  };
  table.create = [](moer_create_args* args, moer_error* error) {
    return guarded(error, [&] {
      const moer_create_args given = adopt(*args, "moer_create_args");
      const moer_routing routing = adopt(*given.routing, "moer_routing");
      const Device device(*given.device);
      const moer_settings exact_gate = device.exact_gate() ? MOER_SETTING_EXACT_GATE : 0;
      require_served(served_by<Backend>(), {given.uses, settings_of(routing) | exact_gate});
      args->backend = reinterpret_cast<moer_backend*>(new Backend(device, routing, given.uses));
    });
  };
  table.destroy = [](moer_backend* backend) { delete reinterpret_cast<Backend*>(backend); };
  table.describe = [](const moer_backend* backend, moer_backend_info* info) {
    fill(*info, self<Backend>(backend).describe());
  };
  table.workspace = [](const moer_backend* backend, moer_workspace_args* args, moer_error* error) {
    return guarded(error, [&] {
      const WorkspaceNeed need =
          args->struct_size == sizeof(*args)
              ? self<Backend>(backend).workspace(*args)
              : self<Backend>(backend).workspace(adopt(*args, "moer_workspace_args"));
      args->size = need.size;
      args->alignment = need.alignment;
    });
  };
}

template <class Backend>
void add_operation_slots(moer_plugin& table) {
  for_each_operation([&]<class Args>(const Args& /*blank*/) {
    if constexpr (kServesOperation<Backend, Args>) {
      table.*Operation<Args>::kSlot = run_operation<Backend, Args>;
    }
  });
  table.call_workspace = call_workspace<Backend>;
  if constexpr (kServesOperation<Backend, moer_plan_args>) {
    table.plan_workspace = [](const moer_backend* backend, moer_plan_size_args* args,
                              moer_error* error) {
      return guarded(error, [&] {
        const WorkspaceNeed need =
            self<Backend>(backend).plan_workspace(adopt(*args, "moer_plan_size_args"));
        args->workspace_size = need.size;
        args->workspace_alignment = need.alignment;
      });
    };
  }
}

template <class Backend>
void add_gate_slots(moer_plugin& table) {
  using Gate = typename Backend::Gate;
  table.prepare_gate = [](const moer_backend* backend, const moer_gate_args* args, moer_gate** gate,
                          moer_error* error) {
    return guarded(error, [&] {
      *gate = reinterpret_cast<moer_gate*>(
          self<Backend>(backend).prepare_gate(adopt(*args, "moer_gate_args")).release());
    });
  };
  table.refresh_gate = [](const moer_backend* backend, moer_gate* gate, const moer_gate_args* args,
                          moer_error* error) {
    return guarded(error, [&] {
      self<Backend>(backend).refresh_gate(*reinterpret_cast<Gate*>(gate),
                                          adopt(*args, "moer_gate_args"));
    });
  };
  table.destroy_gate = [](const moer_backend*, moer_gate* gate) {
    delete reinterpret_cast<Gate*>(gate);
  };
}

template <class Backend>
void add_memory_slots(moer_plugin& table) {
  table.allocate = [](const moer_backend* backend, uint64_t size, void** memory,
                      moer_error* error) {
    return guarded(error, [&] { *memory = self<Backend>(backend).allocate(size); });
  };
  table.deallocate = [](const moer_backend* backend, void* memory) {
    self<Backend>(backend).deallocate(memory);
  };
  table.copy = [](const moer_backend* backend, void* to, const void* from, uint64_t size,
                  moer_copy_direction direction, const moer_stream* stream, moer_error* error) {
    return guarded(error, [&] { self<Backend>(backend).copy(to, from, size, direction, stream); });
  };
  table.synchronize = [](const moer_backend* backend, const moer_stream* stream,
                         moer_error* error) {
    return guarded(error, [&] { self<Backend>(backend).synchronize(stream); });
  };
}

}  // namespace detail

// What moer_get_plugin returns.
template <class Backend>
const moer_plugin* plugin_table() noexcept {
  static const moer_plugin table = [] {
    auto made = sized<moer_plugin>();
    made.abi_major = MOER_ABI_MAJOR;
    made.abi_minor = MOER_ABI_MINOR;
    made.name = Backend::kName;
    made.device = Backend::kDevice;
    detail::add_core_slots<Backend>(made);
    detail::add_operation_slots<Backend>(made);
    if constexpr (requires { typename Backend::Gate; }) detail::add_gate_slots<Backend>(made);
    if constexpr (requires { &Backend::allocate; }) detail::add_memory_slots<Backend>(made);
    return made;
  }();
  return &table;
}

}  // namespace moe_router::kit
