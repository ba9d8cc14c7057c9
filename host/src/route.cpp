// The C API: routing, and the workspace that it needs. At T = 1 each nanosecond here shows.
#include <fmt/format.h>

#include "call_check.hpp"
#include "moe_router/kit/structs.hpp"

using namespace moe_router;

namespace {

[[noreturn, gnu::cold, gnu::noinline]] void refuse_workspace(const moer_route_args& args,
                                                             const moer_workspace_args& need) {
  const uint64_t size = args.workspace != nullptr ? args.workspace_size : 0;
  if (size >= need.size) refuse_data("workspace", args.workspace, need.alignment);
  throw Error(MOER_INVALID_ARGUMENT,
              fmt::format("workspace: size is {} bytes, wanted {} for {} tokens; "
                          "moer_router_workspace gives the size",
                          size, need.size, need.max_tokens));
}

// The pool that the backend gets.
MOER_INLINE const moer_thread_pool* pool_for(const moer_router& router,
                                             const moer_thread_pool* lent) {
  if (lent == nullptr) return router.pool.get();
  if (!router.backend->on_cpu()) refuse_call("pool: only device cpu takes one, wanted NULL");
  if (lent->parallel_for == nullptr) refuse_null("pool: parallel_for");
  if (lent->num_workers < 1 || lent->num_workers > INT32_MAX) {
    kit::refuse_number("pool: num_workers", lent->num_workers, 1, INT32_MAX);
  }
  return lent;
}

MOER_INLINE const moer_gate* prepared(const moer_gate* gate) {
  return gate != nullptr ? gate->prepared.get() : nullptr;
}

template <class Struct>
MOER_INLINE bool is_foreign(const Struct* given) {
  return given != nullptr && given->struct_size != sizeof(Struct);
}

// The backend's status; or none, with nothing done, if a struct has another release's size.
std::optional<moer_status> route_native(const moer_router& router, const moer_route_args& args,
                                        moer_error* error) {
  if (is_foreign(&args) || is_foreign(args.pool)) return std::nullopt;
  const Backend& backend = *router.backend;
  if (args.stream != nullptr) {
    if (is_foreign(args.stream)) return std::nullopt;
    backend.require_streams();
  }
  kit::Sizes sizes(backend.routing());
  if (args.gate != nullptr) {
    backend.require(MOER_USE_HIDDEN_STATES);
    check_owner(backend, *args.gate);
    sizes.fix(kit::Dim::kHidden, args.gate->hidden_size);
  }
  Regions<moer_route_args> regions;
  MemoryCheck check(backend, regions.data());
  if (!kit::check_call(backend.routing(), args, sizes, check)) return std::nullopt;
  if (args.ids->dtype == MOER_I64) backend.require(MOER_USE_I64_IDS);
  const int64_t tokens = sizes[kit::Dim::kTokens];
  moer_workspace_args need{
      sizeof(need), tokens, prepared(args.gate), pool_for(router, args.pool), 0, 1};
  if (tokens == 0) return MOER_OK;

  const moer_status status = backend.table().workspace(backend.handle(), &need, error);
  if (status != MOER_OK) return status;
  if (need.size != 0) {
    const auto begin = reinterpret_cast<uintptr_t>(args.workspace);
    if (args.workspace_size < need.size || begin == 0 || (begin & (need.alignment - 1)) != 0) {
      refuse_workspace(args, need);
    }
    check.claim({begin, begin + need.size, nullptr, "workspace"});
  }

  if (need.gate == args.gate && need.pool == args.pool) {
    return backend.table().route(backend.handle(), &args, error);
  }
  moer_route_args forwarded = args;
  forwarded.gate = need.gate;
  forwarded.pool = need.pool;
  return backend.table().route(backend.handle(), &forwarded, error);
}

// Points `given` at a copy in this release's size.
template <class Struct>
void adopt_into(Struct& copy, const Struct*& given, const char* name) {
  if (given == nullptr) return;
  copy = kit::adopt(*given, name);
  given = &copy;
}

[[gnu::noinline]] moer_status route_foreign(const moer_router& router, const moer_route_args& given,
                                            moer_error* error) {
  moer_route_args args = kit::adopt(given, "moer_route_args");
  std::array<moer_tensor, kit::kRouteTensors.size()> tensors;
  for (size_t i = 0; i < tensors.size(); ++i) {
    adopt_into(tensors[i], args.*kit::kRouteTensors[i].member, kit::kRouteTensors[i].name);
  }
  moer_stream stream;
  adopt_into(stream, args.stream, "stream");
  moer_thread_pool pool;
  adopt_into(pool, args.pool, "pool");
  return route_native(router, args, error).value_or(MOER_INTERNAL);
}

}  // namespace

moer_status moer_route(const moer_router* router, const moer_route_args* args, moer_error* error) {
  moer_status routed = MOER_OK;
  const moer_status checked = kit::guarded(error, [&] {
    const auto native = route_native(required(router, "router"), required(args, "args"), error);
    routed = native ? *native : route_foreign(*router, *args, error);
  });
  return checked != MOER_OK ? checked : routed;
}

moer_status moer_router_workspace(const moer_router* router, moer_workspace_args* args,
                                  moer_error* error) {
  moer_status answered = MOER_OK;
  const moer_status checked = kit::guarded(error, [&] {
    const Backend& backend = *required(router, "router").backend;
    moer_workspace_args need = kit::adopt(required(args, "args"), "moer_workspace_args");
    if (args->struct_size < offsetof(moer_workspace_args, alignment) + sizeof(args->alignment)) {
      refuse_call("moer_workspace_args: struct_size leaves no room for the answer");
    }
    if (need.max_tokens < 0) kit::refuse_number("max_tokens", need.max_tokens, 0);
    if (need.gate != nullptr) check_owner(backend, *need.gate);
    moer_thread_pool pool;
    adopt_into(pool, need.pool, "pool");
    need = {sizeof(need), need.max_tokens, prepared(need.gate), pool_for(*router, need.pool), 0, 1};
    if (need.max_tokens > 0) answered = backend.table().workspace(backend.handle(), &need, error);
    if (answered != MOER_OK) return;
    args->size = need.size;
    args->alignment = need.alignment;
  });
  return checked != MOER_OK ? checked : answered;
}
