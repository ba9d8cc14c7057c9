// The C API: the operations, and the workspace that they need. At T = 1 each nanosecond here shows.
#include <fmt/format.h>

#include "call_check.hpp"
#include "moe_router/kit/structs.hpp"

using namespace moe_router;
using kit::Dim;

namespace {

// What a backend answered about a call's workspace.
struct Need {
  moer_status status;
  uint64_t size;
  uint64_t alignment;
  const char* asked_by;  // the function that tells a caller the size
};

[[noreturn, gnu::cold, gnu::noinline]] void refuse_workspace(const void* given, uint64_t given_size,
                                                             Need need) {
  const uint64_t size = given != nullptr ? given_size : 0;
  if (size >= need.size) refuse_data("workspace", given, need.alignment);
  throw Error(MOER_INVALID_ARGUMENT,
              fmt::format("workspace: size is {} bytes, wanted {} for this call; {} gives the size",
                          size, need.size, need.asked_by));
}

// The pool that the backend gets.
MOER_INLINE const moer_thread_pool* pool_for(const moer_router& router,
                                             const moer_thread_pool* lent) {
  if (lent == nullptr) return router.pool.get();
  if (!router.backend->on_cpu()) refuse_call("pool: only device cpu takes one, wanted NULL");
  if (lent->parallel_for == nullptr) refuse_null("pool: parallel_for");
  checks::check_range("pool: num_workers", lent->num_workers, 1, INT32_MAX);
  return lent;
}

MOER_INLINE const moer_gate* backends_own(const Backend& backend, const moer_gate* gate) {
  if (gate == nullptr) return nullptr;
  backend.require(MOER_USE_HIDDEN_STATES);
  if (&gate->backend() != &backend) refuse_call("gate: another router prepared it");
  return gate->prepared.get();
}

template <class Struct>
MOER_INLINE bool is_foreign(const Struct* given) {
  return given != nullptr && given->struct_size != sizeof(Struct);
}

// Points `given` at a copy in this release's size.
template <class Struct>
void adopt_into(Struct& copy, const Struct*& given, const char* name) {
  if (given == nullptr) return;
  copy = kit::adopt(*given, name);
  given = &copy;
}

// For route and logits. The pool and gate are those that the backend gets.
MOER_INLINE Need ask_workspace(const Backend& backend, int64_t tokens, const moer_gate* gate,
                               const moer_tensor* gate_weight, const moer_thread_pool* pool,
                               moer_error* error) {
  moer_workspace_args args{sizeof(args), tokens, gate, pool, 0, 1, gate_weight};
  const moer_status status = backend.table().workspace(backend.handle(), &args, error);
  return {status, args.size, args.alignment, "moer_router_workspace"};
}

template <class Args>
MOER_INLINE Need ask_plan_workspace(const Backend& backend, int64_t slots, const Args& plan,
                                    moer_error* error) {
  moer_plan_size_args args{
      sizeof(args), slots, plan.num_experts, plan.block_size, plan.empty_slots, plan.pool, 0, 0, 1};
  const moer_status status = backend.table().plan_workspace(backend.handle(), &args, error);
  return {status, args.workspace_size, args.workspace_alignment, "moer_plan_sizes"};
}

// Whether an output that every call has is empty. The others then are too.
template <class Args>
MOER_INLINE bool writes_nothing(const checks::Sizes& sizes) {
  return !kit::all_rows<Args>([&](auto at) MOER_ROW_VISITOR {
    constexpr const kit::TensorRow<Args>& kRow = decltype(at)::kRow;
    if (kRow.role != kit::Role::kOutput || !kRow.required) return true;
    return sizes[kRow.rows] != 0 && (kRow.columns < Dim::kTokens || sizes[kRow.columns] != 0);
  });
}

template <class Args>
MOER_INLINE moer_status claim_workspace(const Backend& backend, const Args& args,
                                        const checks::Sizes& sizes, MemoryCheck& check,
                                        moer_error* error) {
  Need need;
  if constexpr (kit::Operation<Args>::kWorkspace == kit::WorkspaceSlot::kPlan) {
    need = ask_plan_workspace(backend, sizes[Dim::kTokens] * sizes[Dim::kWidth], args, error);
  } else {
    need =
        ask_workspace(backend, sizes[Dim::kTokens], args.gate, args.gate_weight, args.pool, error);
  }
  if (need.status != MOER_OK || need.size == 0) return need.status;
  const auto begin = reinterpret_cast<uintptr_t>(args.workspace);
  if (args.workspace_size < need.size || begin == 0 || (begin & (need.alignment - 1)) != 0) {
    refuse_workspace(args.workspace, args.workspace_size, need);
  }
  check.claim({begin, begin + need.size, nullptr, "workspace"});
  return MOER_OK;
}

// No status of the API. A std::optional would come back through memory, and stall each call.
constexpr moer_status kForeignStruct = INT32_MIN;

// Checks `args`, makes them what the backend takes, and returns its status. It returns
// kForeignStruct, with nothing changed, if a struct that they point to has another release's size.
template <class Args>
moer_status run_native(const moer_router& router, Args& args, moer_error* error) {
  constexpr bool kTakesGate = requires { args.gate; };
  const Backend& backend = *router.backend;
  backend.require(kit::Operation<Args>::kUse);
  if (is_foreign(args.pool)) return kForeignStruct;
  if (args.stream != nullptr) {
    if (is_foreign(args.stream)) return kForeignStruct;
    backend.require_streams();
  }
  checks::Sizes sizes(backend.routing());
  if constexpr (kTakesGate) {
    if (backends_own(backend, args.gate) != nullptr)
      sizes.fix(Dim::kHidden, args.gate->hidden_size);
  }
  Regions<Args> regions;
  MemoryCheck check(backend, regions.data());
  if (!checks::check_call(backend.routing(), args, sizes, check)) return kForeignStruct;

  args.pool = pool_for(router, args.pool);
  if constexpr (kTakesGate) args.gate = backends_own(backend, args.gate);
  if constexpr (std::is_same_v<Args, moer_plan_args>) args.num_experts = sizes[Dim::kPlanExperts];
  if constexpr (std::is_same_v<Args, moer_route_args>) {
    if (args.ids->dtype == MOER_I64) backend.require(MOER_USE_I64_IDS);
  }
  if (writes_nothing<Args>(sizes)) return MOER_OK;
  if constexpr (requires { args.workspace; }) {
    const moer_status status = claim_workspace(backend, args, sizes, check, error);
    if (status != MOER_OK) return status;
  }
  return (backend.table().*kit::Operation<Args>::kSlot)(backend.handle(), &args, error);
}

template <class Args>
[[gnu::noinline]] moer_status run_foreign(const moer_router& router, Args args, moer_error* error) {
  const auto& rows = kit::Operation<Args>::kTensors;
  std::array<moer_tensor, kit::Operation<Args>::kTensors.size()> tensors;
  for (size_t i = 0; i < rows.size(); ++i)
    adopt_into(tensors[i], args.*rows[i].member, rows[i].name);
  moer_stream stream;
  adopt_into(stream, args.stream, "stream");
  moer_thread_pool pool;
  adopt_into(pool, args.pool, "pool");
  const moer_status status = run_native(router, args, error);
  return status != kForeignStruct ? status : MOER_INTERNAL;
}

// As kit::guarded, for a body that passes on a backend's status.
template <class Body>
MOER_INLINE moer_status forwarded(moer_error* error, const Body& body) {
  moer_status answer = MOER_OK;
  const moer_status checked = kit::guarded(error, [&] { answer = body(); });
  return checked != MOER_OK ? checked : answer;
}

template <class Args>
MOER_INLINE moer_status run(const moer_router* router, const Args* given, moer_error* error) {
  return forwarded(error, [&] {
    const moer_router& checked = required(router, "router");
    const bool same_size = required(given, "args").struct_size == sizeof(Args);
    Args args = same_size ? *given : kit::adopt(*given, kit::Operation<Args>::kArgsName);
    const moer_status native = run_native(checked, args, error);
    return native != kForeignStruct ? native : run_foreign(checked, args, error);
  });
}

// A question about sizes, in this release's size. The caller's must reach to `answer_end`.
template <class Args>
Args adopt_question(const Args* given, const char* name, size_t answer_end) {
  const Args question = kit::adopt(required(given, "args"), name);
  if (given->struct_size < answer_end)
    checks::refuse_tensor(name, "struct_size leaves no room for the answer");
  return question;
}

}  // namespace

#define MOER_ENTRY_POINT(name)                                                       \
  moer_status moer_##name(const moer_router* router, const moer_##name##_args* args, \
                          moer_error* error) {                                       \
    return run(router, args, error);                                                 \
  }
MOER_FOR_EACH_OPERATION(MOER_ENTRY_POINT)

moer_status moer_router_workspace(const moer_router* router, moer_workspace_args* args,
                                  moer_error* error) {
  return forwarded(error, [&] {
    const Backend& backend = *required(router, "router").backend;
    auto asked =
        adopt_question(args, "moer_workspace_args", offsetof(moer_workspace_args, gate_weight));
    checks::check_range("max_tokens", asked.max_tokens, 0);
    moer_thread_pool pool;
    adopt_into(pool, asked.pool, "pool");
    moer_tensor weight;
    adopt_into(weight, asked.gate_weight, "gate_weight");
    if (asked.gate_weight != nullptr) {
      if (asked.gate != nullptr) checks::refuse_both("gate", "gate_weight");
      backend.require(MOER_USE_GATE_IN_PLACE);
      checks::Sizes(backend.routing())
          .check("gate_weight", weight, kit::kFloat, Dim::kLogits, Dim::kHidden);
      checks::check_hidden_size(weight.shape[1]);
    }
    asked.gate = backends_own(backend, asked.gate);
    asked.pool = pool_for(*router, asked.pool);
    const Need need = asked.max_tokens == 0 ? Need{MOER_OK, 0, 1, nullptr}
                                            : ask_workspace(backend, asked.max_tokens, asked.gate,
                                                            asked.gate_weight, asked.pool, error);
    if (need.status != MOER_OK) return need.status;
    args->size = need.size;
    args->alignment = need.alignment;
    return MOER_OK;
  });
}

moer_status moer_plan_sizes(const moer_router* router, moer_plan_size_args* args,
                            moer_error* error) {
  return forwarded(error, [&] {
    const Backend& backend = *required(router, "router").backend;
    backend.require(MOER_USE_PLAN);
    auto asked =
        adopt_question(args, "moer_plan_size_args",
                       offsetof(moer_plan_size_args, workspace_alignment) + sizeof(uint64_t));
    checks::check_range("num_slots", asked.num_slots, 0, INT32_MAX);
    asked.num_experts = checks::plan_experts(backend.routing(), asked);
    const kit::PlanRows rows = checks::checked_plan_rows(asked.num_slots, asked.num_experts, asked);
    moer_thread_pool pool;
    adopt_into(pool, asked.pool, "pool");
    asked.pool = pool_for(*router, asked.pool);
    const Need need = ask_plan_workspace(backend, asked.num_slots, asked, error);
    if (need.status != MOER_OK) return need.status;
    args->num_rows = rows.usual;
    args->workspace_size = need.size;
    args->workspace_alignment = need.alignment;
    return MOER_OK;
  });
}
