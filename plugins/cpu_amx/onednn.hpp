// The private oneDNN, opened on first use and never closed.
#pragma once

#include <oneapi/dnnl/dnnl.h>

#include <memory>
#include <mutex>

namespace moe_router::cpu_amx {

// Calls go through pointers, so that a router without a gate never maps the library.
#define MOER_ONEDNN_FUNCTIONS(X)        \
  X(get_effective_cpu_isa)              \
  X(engine_create)                      \
  X(stream_create)                      \
  X(stream_destroy)                     \
  X(memory_desc_create_with_tag)        \
  X(memory_desc_get_size)               \
  X(memory_desc_destroy)                \
  X(memory_create)                      \
  X(memory_destroy)                     \
  X(primitive_attr_create)              \
  X(primitive_attr_set_scratchpad_mode) \
  X(primitive_attr_destroy)             \
  X(matmul_primitive_desc_create)       \
  X(primitive_desc_query)               \
  X(primitive_desc_query_md)            \
  X(primitive_desc_destroy)             \
  X(primitive_create)                   \
  X(primitive_execute)                  \
  X(primitive_destroy)

struct OneDnn {
  // Opens the one in onednn/ beside this plugin, unless one is linked in. Throws MOER_UNAVAILABLE.
  static const OneDnn& get();

  // Whether oneDNN will use `wanted` here. ONEDNN_MAX_CPU_ISA can hold it below the CPU's own.
  [[nodiscard]] bool uses(dnnl_cpu_isa_t wanted) const { return (isa & wanted) == wanted; }

#define MOER_MEMBER(name) decltype(&dnnl_##name) name = nullptr;  // NOLINT(*-macro-parentheses)
  MOER_ONEDNN_FUNCTIONS(MOER_MEMBER)
#undef MOER_MEMBER
  dnnl_cpu_isa_t isa = dnnl_cpu_isa_default;
  dnnl_engine_t engine = nullptr;
};

// Held while oneDNN compiles. It makes a fork wait, since the child would inherit oneDNN's own
// locks. And it throws std::bad_alloc if address space is short: oneDNN does not check all that it
// allocates, and would crash.
class CompileGuard {
 public:
  CompileGuard();

 private:
  std::lock_guard<std::mutex> lock_;
};

// Throws std::bad_alloc unless the heap has the few small blocks that running a product takes.
void require_heap_for_call();

// Throws unless oneDNN succeeded.
void check(dnnl_status_t status, const char* action);

template <class Object>
using Owned = std::unique_ptr<Object, dnnl_status_t (*)(Object*)>;

// Calls one of oneDNN's create functions, whose first parameter is the result.
template <class Object, class Create, class... Arguments>
Owned<Object> make(const char* action, dnnl_status_t (*destroy)(Object*), Create create,
                   Arguments... arguments) {
  Object* object = nullptr;
  check(create(&object, arguments...), action);
  return {object, destroy};
}

}  // namespace moe_router::cpu_amx
