// The C API: the operations, and the workspace that they need. At T = 1 each nanosecond here shows.
#include <fmt/format.h>

#include "call_check.hpp"
#include "moe_router/kit/structs.hpp"
#include "stacks.hpp"

using namespace moe_router;
using kit::Dim;

namespace {

// What a backend answered about a call's workspace.
struct Need {
  moer_status status;
  uint64_t size;
  uint64_t alignment;
  const char* asked_by;  // the function that tells a caller the size

  moer_status answer(uint64_t& callers_size, uint64_t& callers_alignment) const {
    if (status != MOER_OK) return status;
    callers_size = size;
    callers_alignment = alignment;
    return MOER_OK;
  }
};

constexpr Need kNoNeed{MOER_OK, 0, 1, nullptr};

[[noreturn, gnu::cold, gnu::noinline]] void refuse_workspace(const void* given, uint64_t given_size,
                                                             Need need) {
  const uint64_t size = given != nullptr ? given_size : 0;
  if (size >= need.size) refuse_data("workspace", given, need.alignment);
  refuse_call(fmt::format("workspace: size is {} bytes, wanted {} for this call; {} gives the size",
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

// For arguments as the backend takes them.
template <class Args>
MOER_INLINE Need need_of(const Backend& backend, const Args& args, const checks::Sizes& sizes,
                         moer_error* error) {
  using enum kit::WorkspaceSlot;
  constexpr kit::WorkspaceSlot kSlot = kit::Operation<Args>::kWorkspace;
  if constexpr (kSlot == kRoute) {
    return ask_workspace(backend, sizes[Dim::kTokens], args.gate, args.gate_weight, args.pool,
                         error);
  } else if constexpr (kSlot == kPlan) {
    return ask_plan_workspace(backend, sizes[Dim::kTokens] * sizes[Dim::kWidth], args, error);
  } else if constexpr (kSlot == kCall) {
    moer_call_workspace_args asked{sizeof(asked), kit::Operation<Args>::kName, &args, 0, 1};
    const moer_status status = backend.table().call_workspace(backend.handle(), &asked, error);
    return {status, asked.size, asked.alignment, "moer_call_workspace"};
  } else {
    return kNoNeed;
  }
}

template <class Args>
MOER_INLINE Region workspace_of(const Args& args, const Need& need) {
  const auto begin = reinterpret_cast<uintptr_t>(args.workspace);
  if (args.workspace_size < need.size || begin == 0 || (begin & (need.alignment - 1)) != 0) {
    refuse_workspace(args.workspace, args.workspace_size, need);
  }
  return {begin, begin + need.size, nullptr, "workspace"};
}

// Calls visit(name, pointer) for each of the call's projections, whether or not it is NULL.
template <class Args, class Visit>
MOER_INLINE void for_each_projection(Args& args, const Visit& visit) {
  if constexpr (kit::HasProjections<Args>) {
    for (const auto& [name, member] : kit::Operation<Args>::kProjections) visit(name, args.*member);
  }
}

// The sizes that are known before a tensor is looked at.
template <class Args>
MOER_INLINE checks::Sizes first_sizes(const Backend& backend, const Args& args) {
  checks::Sizes sizes(backend.routing());
  if constexpr (requires { args.gate; }) {
    if (backends_own(backend, args.gate) != nullptr)
      sizes.fix(Dim::kHidden, args.gate->hidden_size);
  }
  return sizes;
}

// Makes checked arguments what the backend takes.
template <class Args>
MOER_INLINE void resolve(const moer_router& router, Args& args, const checks::Sizes& sizes) {
  args.pool = pool_for(router, args.pool);
  if constexpr (requires { args.gate; }) args.gate = backends_own(*router.backend, args.gate);
  if constexpr (std::is_same_v<Args, moer_plan_args>) args.num_experts = sizes[Dim::kPlanExperts];
  if constexpr (std::is_same_v<Args, moer_route_args>) {
    if (args.ids->dtype == MOER_I64) router.backend->require(MOER_USE_I64_IDS);
  }
}

// No status of the API. A std::optional would come back through memory, and stall each call.
constexpr moer_status kForeignStruct = INT32_MIN;

// Checks `args`, makes them what the backend takes, and returns its status. It returns
// kForeignStruct, with nothing changed, if a struct that they point to has another release's size.
template <class Args>
moer_status run_native(const moer_router& router, Args& args, moer_error* error) {
  const Backend& backend = *router.backend;
  backend.require(kit::Operation<Args>::kUse);
  bool foreign = is_foreign(args.pool) || is_foreign(args.stream);
  for_each_projection(args, [&](const char*, const auto* given) { foreign |= is_foreign(given); });
  if (foreign) return kForeignStruct;
  if (args.stream != nullptr) backend.require_streams();
  checks::Sizes sizes = first_sizes(backend, args);
  Regions<Args> regions;
  MemoryCheck check(backend, regions.data());
  if (!checks::check_call(backend.routing(), args, sizes, check)) return kForeignStruct;
  resolve(router, args, sizes);

  const bool is_empty = writes_nothing<Args>(sizes);
  if constexpr (kit::Operation<Args>::kWorkspace != kit::WorkspaceSlot::kNone) {
    const Need need = is_empty ? kNoNeed : need_of(backend, args, sizes, error);
    if (need.status != MOER_OK) return need.status;
    if (need.size != 0) check.claim(workspace_of(args, need));
  }
  for_each_projection(args, [&](const char* name, const auto* given) {
    if (given != nullptr) check_memory(name, *given, check.claimed());
  });
  if (is_empty) return MOER_OK;
  return (backend.table().*kit::Operation<Args>::kSlot)(backend.handle(), &args, error);
}

// A call with every struct that it points to in this release's size.
template <class Args>
class Adopted {
 public:
  explicit Adopted(const Args& given) : args(kit::adopt(given, kit::Operation<Args>::kArgsName)) {
    for (size_t i = 0; i < kRows.size(); ++i) {
      adopt_into(tensors_[i], args.*kRows[i].member, kRows[i].name);
    }
    size_t count = 0;
    for_each_projection(args, [&](const char* name, auto& projection) {
      adopt_into(projections_.at(count++), projection, name);
    });
    adopt_into(stream_, args.stream, "stream");
    adopt_into(pool_, args.pool, "pool");
  }
  Adopted(const Adopted&) = delete;
  Adopted& operator=(const Adopted&) = delete;

  Args args;

 private:
  static constexpr const auto& kRows = kit::Operation<Args>::kTensors;
  std::array<moer_tensor, kRows.size()> tensors_;
  std::array<moer_projection, kit::Operation<moer_experts_args>::kProjections.size()> projections_;
  moer_stream stream_;
  moer_thread_pool pool_;
};

template <class Args>
[[gnu::noinline]] moer_status run_foreign(const moer_router& router, const Args& given,
                                          moer_error* error) {
  Adopted<Args> call(given);
  const moer_status status = run_native(router, call.args, error);
  return status != kForeignStruct ? status : MOER_INTERNAL;
}

template <class Args>
Need ask_for_call(const moer_router& router, const Args& given, moer_error* error) {
  const Backend& backend = *router.backend;
  Adopted<Args> call(given);
  backend.require(kit::uses_of(call.args));
  if (call.args.stream != nullptr) backend.require_streams();
  checks::Sizes sizes = first_sizes(backend, call.args);
  static_cast<void>(checks::check_call(backend.routing(), call.args, sizes, checks::NoMemory{}));
  resolve(router, call.args, sizes);
  return writes_nothing<Args>(sizes) ? kNoNeed : need_of(backend, call.args, sizes, error);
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
    const bool same_size = !is_foreign(&required(given, "args"));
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

moer_status moer_call_workspace(const moer_router* router, moer_call_workspace_args* args,
                                moer_error* error) {
  return forwarded(error, [&] {
    const moer_router& checked = required(router, "router");
    const auto asked =
        adopt_question(args, "moer_call_workspace_args",
                       offsetof(moer_call_workspace_args, alignment) + sizeof(uint64_t));
    const std::string_view name = &required(asked.operation, "operation");
    Need need = kNoNeed;
    const bool known = kit::any_operation([&]<class Args>(const Args& /*blank*/) {
      if (name != kit::Operation<Args>::kName) return false;
      need = ask_for_call(checked, required(static_cast<const Args*>(asked.call), "call"), error);
      return true;
    });
    if (!known) throw Error(MOER_UNSUPPORTED, "this release has no operation " + in_quotes(name));
    return need.answer(args->size, args->alignment);
  });
}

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
    const Need need = asked.max_tokens == 0 ? kNoNeed
                                            : ask_workspace(backend, asked.max_tokens, asked.gate,
                                                            asked.gate_weight, asked.pool, error);
    return need.answer(args->size, args->alignment);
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
    if (need.status == MOER_OK) args->num_rows = rows.usual;
    return need.answer(args->workspace_size, args->workspace_alignment);
  });
}
