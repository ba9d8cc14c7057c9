#include "cpu_amx/onednn.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <filesystem>

#include "moe_router/kit/error.hpp"

namespace moe_router::cpu_amx {
namespace {

// Ample room for oneDNN to load its 53 MB, to compile one product, and to run one.
constexpr size_t kLoadBytes = 80 << 20;
constexpr size_t kCompileBytes = 16 << 20;
constexpr size_t kCallBytes = 32 << 10;

std::mutex mutex;

__attribute__((constructor)) void make_forks_wait() {
  const auto unlock = [] { mutex.unlock(); };
  pthread_atfork([] { mutex.lock(); }, unlock, unlock);
}

// Writable, so that a limit on data or on overcommitting counts it too. No page is touched.
bool has_address_space(size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory != MAP_FAILED && munmap(memory, size) == 0;
}

#if defined(MOER_STATIC_ONEDNN)
void find_functions(OneDnn& api) {
#define MOER_FIND(name) api.name = dnnl_##name;
  MOER_ONEDNN_FUNCTIONS(MOER_FIND)
#undef MOER_FIND
}
#else
std::filesystem::path library_path() {
  Dl_info plugin{};
  if (dladdr(reinterpret_cast<void*>(&library_path), &plugin) == 0) {
    throw Error(MOER_UNAVAILABLE, "cannot find the plugin's own folder, which holds oneDNN");
  }
  // A link to the plugin has no oneDNN beside it.
  return std::filesystem::weakly_canonical(plugin.dli_fname).parent_path() / "onednn" /
         "libmoednn.so";
}

void* found(void* result) {
  if (result != nullptr) return result;
  throw Error(MOER_UNAVAILABLE, std::string("cannot load oneDNN: ") + dlerror());
}

// onednn/isolate.cmake has given every symbol a prefix.
void find_functions(OneDnn& api) {
  void* library = found(dlopen(library_path().c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE));
#define MOER_FIND(name) \
  api.name = reinterpret_cast<decltype(api.name)>(found(dlsym(library, "moer_dnnl_" #name)));
  MOER_ONEDNN_FUNCTIONS(MOER_FIND)
#undef MOER_FIND
}
#endif

}  // namespace

const OneDnn& OneDnn::get() {
  static constinit OneDnn api;
  const std::lock_guard lock(mutex);
  if (api.engine != nullptr) return api;
  if (!has_address_space(kLoadBytes)) {
    throw Error(MOER_UNAVAILABLE, "cannot load oneDNN: it needs " +
                                      std::to_string(kLoadBytes >> 20) +
                                      " MiB of free address space");
  }
  find_functions(api);
  api.isa = api.get_effective_cpu_isa();
  check(api.engine_create(&api.engine, dnnl_cpu, 0), "start");
  return api;
}

CompileGuard::CompileGuard() : lock_(mutex) {
  if (!has_address_space(kCompileBytes)) throw std::bad_alloc();
}

void require_heap_for_call() {
  void* volatile block = ::operator new(kCallBytes);
  ::operator delete(block);
}

void check(dnnl_status_t status, const char* action) {
  if (status == dnnl_success) return;
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  throw Error(MOER_INTERNAL,
              std::string("oneDNN could not ") + action + ": status " + std::to_string(status));
}

}  // namespace moe_router::cpu_amx
