// The C API: the router's device memory. The host stands in where that is ordinary memory.
#include <fmt/format.h>

#include <cstdlib>

#include "handles.hpp"

using namespace moe_router;

namespace {

constexpr size_t kAlignment = 256;

const Backend& backend_of(const moer_router* router) { return *required(router, "router").backend; }

bool has_allocator(const Backend& backend) {
  return backend.table().allocate != nullptr && backend.table().deallocate != nullptr;
}

void require_host_memory(const Backend& backend, const char* absent_slot) {
  if ((backend.info().flags & MOER_INFO_HOST_MEMORY) != 0) return;
  throw Error(MOER_UNSUPPORTED, fmt::format("backend {} has device memory, but no {}",
                                            printable(backend.table().name), absent_slot));
}

}  // namespace

moer_status moer_device_allocate(const moer_router* router, uint64_t size, void** memory,
                                 moer_error* error) {
  return kit::guarded(error, [&] {
    required(memory, "memory") = nullptr;
    const Backend& backend = backend_of(router);
    if (size == 0) return;
    if (has_allocator(backend)) {
      return call_slot(backend.table().allocate, backend.handle(), size, memory);
    }
    require_host_memory(backend, "allocate and deallocate");
    if (size > PTRDIFF_MAX || posix_memalign(memory, kAlignment, size) != 0) {
      throw Error(MOER_OUT_OF_MEMORY, fmt::format("out of memory for {} bytes", size));
    }
  });
}

void moer_device_deallocate(const moer_router* router, void* memory) {
  if (router == nullptr || memory == nullptr) return;
  const Backend& backend = *router->backend;
  if (has_allocator(backend)) return backend.table().deallocate(backend.handle(), memory);
  std::free(memory);
}

moer_status moer_device_copy(const moer_router* router, void* to, const void* from, uint64_t size,
                             moer_copy_direction direction, const moer_stream* stream,
                             moer_error* error) {
  return kit::guarded(error, [&] {
    const Backend& backend = backend_of(router);
    moer_stream stream_copy;
    const moer_stream* adopted = backend.adopt_stream(stream, stream_copy);
    if (direction != MOER_COPY_TO_DEVICE && direction != MOER_COPY_TO_HOST) {
      refuse_call(fmt::format("direction is {}, wanted MOER_COPY_TO_DEVICE or MOER_COPY_TO_HOST",
                              direction));
    }
    if (size == 0) return;
    if (to == nullptr || from == nullptr) refuse_null(to == nullptr ? "to" : "from");
    const moer_plugin& table = backend.table();
    if (table.copy != nullptr) {
      return call_slot(table.copy, backend.handle(), to, from, size, direction, adopted);
    }
    require_host_memory(backend, "copy");
    if (table.synchronize != nullptr) call_slot(table.synchronize, backend.handle(), adopted);
    std::memmove(to, from, size);
  });
}

moer_status moer_device_synchronize(const moer_router* router, const moer_stream* stream,
                                    moer_error* error) {
  return kit::guarded(error, [&] {
    const Backend& backend = backend_of(router);
    moer_stream stream_copy;
    const moer_stream* adopted = backend.adopt_stream(stream, stream_copy);
    if (backend.table().synchronize == nullptr) return require_host_memory(backend, "synchronize");
    call_slot(backend.table().synchronize, backend.handle(), adopted);
  });
}
