#include "plugin.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <boost/dll/shared_library.hpp>
#include <cstddef>
#include <fstream>

// The linker's name for this library's own ELF header.
extern "C" [[gnu::visibility("hidden")]] const ElfW(Ehdr) __ehdr_start;

namespace moe_router {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void unavailable(const std::string& reason) { throw Error(MOER_UNAVAILABLE, reason); }

// dlopen maps what a file's headers promise, and a missing page ends the process with SIGBUS.
void check_library_file(const fs::path& path) {
  std::error_code failure;
  const uint64_t size = fs::file_size(path, failure);
  if (failure) unavailable("cannot be read: " + failure.message());
  std::ifstream file(path, std::ios::binary);
  if (!file) unavailable("cannot be read: " + std::generic_category().message(errno));

  const auto need = [&](uint64_t offset, uint64_t bytes) {
    if (offset <= size && bytes <= size - offset) return;
    unavailable(
        fmt::format("is truncated: it has {} bytes, wanted {} or more", size, offset + bytes));
  };
  const auto read = [&](auto& part, uint64_t offset) {
    need(offset, sizeof(part));
    file.seekg(static_cast<std::streamoff>(offset));
    file.read(reinterpret_cast<char*>(&part), sizeof(part));
  };

  std::array<char, SELFMAG> magic{};
  read(magic, 0);
  if (std::string_view(magic.data(), magic.size()) != ELFMAG)
    unavailable("is not a shared library");
  ElfW(Ehdr) header{};
  read(header, 0);
  if (header.e_machine != __ehdr_start.e_machine ||
      header.e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS]) {
    unavailable("was built for another CPU architecture");
  }
  need(header.e_shoff, uint64_t{header.e_shnum} * header.e_shentsize);
  for (uint64_t i = 0; i < header.e_phnum; ++i) {
    ElfW(Phdr) segment{};
    read(segment, header.e_phoff + i * sizeof(segment));
    if (segment.p_filesz != 0) need(segment.p_offset, segment.p_filesz);
  }
}

moer_get_plugin_fn open_library(const fs::path& path) {
  namespace mode = boost::dll::load_mode;
  try {
    // Binding now finds a missing symbol here and not at the first request. Unloading is unsafe:
    // device runtimes leave threads and exit handlers behind.
    const boost::dll::shared_library library(
        path, mode::rtld_now | mode::rtld_local | static_cast<mode::type>(RTLD_NODELETE));
    if (!library.has(MOER_PLUGIN_SYMBOL)) unavailable("does not export " MOER_PLUGIN_SYMBOL);
    return &library.get<const moer_plugin*()>(MOER_PLUGIN_SYMBOL);
  } catch (const std::system_error& failure) {
    // Boost's text is "... (dlerror...: REASON): Bad file descriptor", whatever the reason.
    std::string_view reason = failure.what();
    if (const size_t mark = reason.find("(dlerror"); mark != std::string_view::npos) {
      reason.remove_prefix(reason.find(": ", mark) + 2);
      reason = reason.substr(0, reason.rfind(')'));
    }
    const std::string own_name = path.string() + ": ";
    if (reason.starts_with(own_name)) reason.remove_prefix(own_name.size());
    unavailable("does not load: " + printable(reason));
  }
}

// A longer table's tail holds slots that this release never calls, so it may hold anything.
moer_plugin adopt_table(const moer_plugin* given) {
  if (given == nullptr) unavailable(MOER_PLUGIN_SYMBOL " returned NULL");
  moer_plugin table{};
  const uint64_t whole_slots = given->struct_size / sizeof(void*) * sizeof(void*);
  std::memcpy(&table, given, std::min<uint64_t>(whole_slots, sizeof(table)));
  if (whole_slots >= offsetof(moer_plugin, name) && table.abi_major != MOER_ABI_MAJOR) {
    unavailable(fmt::format("has ABI major {}, wanted {}", table.abi_major, MOER_ABI_MAJOR));
  }
  constexpr uint64_t kRequired = offsetof(moer_plugin, prepare_gate);
  if (whole_slots < kRequired) {
    unavailable(fmt::format("its table's struct_size is {}, wanted at least {}", given->struct_size,
                            kRequired));
  }
  const auto require = [](auto slot, const char* name) {
    if (slot == nullptr) unavailable(fmt::format("its table has no {}", name));
  };
  require(table.name, "name");
  require(table.device, "device");
  require(table.probe, "probe");
  require(table.create, "create");
  require(table.destroy, "destroy");
  require(table.describe, "describe");
  require(table.workspace, "workspace");
  require(table.route, "route");
  table.struct_size = sizeof(table);
  return table;
}

bool has_slot(const moer_plugin& table, kit::WorkspaceSlot slot) {
  if (slot == kit::WorkspaceSlot::kCall) return table.call_workspace != nullptr;
  return slot != kit::WorkspaceSlot::kPlan || table.plan_workspace != nullptr;
}

// What a backend can't serve, whatever it says.
moer_uses lacking_slots(const moer_plugin& table) {
  moer_uses lacking = 0;
  if (table.prepare_gate == nullptr || table.refresh_gate == nullptr ||
      table.destroy_gate == nullptr) {
    lacking = kGateUses;
  }
  kit::for_each_operation([&]<class Args>(const Args& /*blank*/) {
    using Operation = kit::Operation<Args>;
    if (table.*Operation::kSlot == nullptr || !has_slot(table, Operation::kWorkspace)) {
      lacking |= kit::kOwnUse<Args>;
    }
  });
  return lacking;
}

}  // namespace

moer_plugin load_plugin(const fs::path& path) {
  check_library_file(path);
  return adopt_table(open_library(path)());
}

DeviceArgs::DeviceArgs(const moer_plugin& table, const ResolvedConfig& config,
                       const moer_stream* stream) {
  for (const auto& [key, value] : config.backend_options) {
    keys_.push_back(key.c_str());
    values_.push_back(value.c_str());
  }
  args_ = {sizeof(args_), config.device_index, stream, std::ssize(keys_),
           keys_.data(),  values_.data(),      0,      0};
  if (table.abi_minor == 0) return;  // it would refuse the fields below
  args_.flags = (config.uses ? MOER_DEVICE_USES_NAMED : 0) |
                (config.exact_gate.value_or(false) ? MOER_DEVICE_EXACT_GATE : 0);
  args_.named_uses = config.uses.value_or(0);
}

kit::Served probe_plugin(const moer_plugin& table, const DeviceArgs& device, bool automatic) {
  moer_probe_args args{sizeof(args), device.get(), automatic ? MOER_PROBE_AUTOMATIC : 0, 0, 0};
  call_slot(table.probe, &args);
  // A backend of ABI 1.0 may have claimed every bit, not knowing what later ones would mean.
  const moer_uses known = args.serves_settings == 0 ? kit::kAllUses : kit::kKnown.uses;
  return {args.serves & known & ~lacking_slots(table),
          (args.serves_settings | MOER_SETTINGS_1_0) & kit::kKnown.settings};
}

}  // namespace moe_router
