#include "cpu_amx/onednn.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "moe_router/kit/error.hpp"

namespace moe_router::cpu_amx {
namespace {

std::filesystem::path library_path() {
  Dl_info plugin{};
  if (dladdr(reinterpret_cast<void*>(&library_path), &plugin) == 0) {
    throw Error(MOER_UNAVAILABLE, "cannot find the plugin's own folder, which holds oneDNN");
  }
  // A link to the plugin has no oneDNN beside it.
  return std::filesystem::weakly_canonical(plugin.dli_fname).parent_path() / "onednn" /
         "libmoer_onednn.so";
}

void* found(void* result) {
  if (result != nullptr) return result;
  throw Error(MOER_UNAVAILABLE, std::string("cannot load oneDNN: ") + dlerror());
}

OneDnn open() {
  void* library = found(dlopen(library_path().c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE));
  OneDnn api;
#define MOER_LOAD(name) \
  api.name = reinterpret_cast<decltype(api.name)>(found(dlsym(library, "dnnl_" #name)));
  MOER_ONEDNN_FUNCTIONS(MOER_LOAD)
#undef MOER_LOAD
  check(api.engine_create(&api.engine, dnnl_cpu, 0), "start");
  return api;
}

}  // namespace

const OneDnn& OneDnn::get() {
  static const OneDnn api = open();
  return api;
}

void check(dnnl_status_t status, const char* action) {
  if (status == dnnl_success) return;
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  throw Error(MOER_INTERNAL,
              std::string("oneDNN could not ") + action + ": status " + std::to_string(status));
}

}  // namespace moe_router::cpu_amx
