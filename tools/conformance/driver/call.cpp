#include "driver/call.hpp"

#include <bit>

#include "moe_router/kit/floats.hpp"
#include "moe_router/kit/structs.hpp"

namespace moe_router::conformance {

template <class Args>
CallOf<Args>::CallOf(CaseOf<Args> test, const Target& target)
    : test_(std::move(test)), target_(target), args_(test_.fields) {
  args_.struct_size = sizeof(args_);
  args_.stream = target.stream;
  args_.pool = target.pool;
  for (const RowOf<Args> row : kRows<Args>) {
    if (!test_.passes(row)) continue;
    args_.*row->member = &placed_[row.index()].emplace(place(test_.tensor(row))).view;
  }
  add_gate_and_workspace();
  add_plan_workspace();
}

template <class Args>
void CallOf<Args>::reload(const CaseOf<Args>& test) {
  for (const auto& row : kRows<Args>) {
    if (test_.tensor(row).describe() == test.tensor(row).describe()) continue;
    throw Error(MOER_INVALID_ARGUMENT, "a reloaded case must keep its shapes and types");
  }
  wait();
  test_ = test;
  for (const RowOf<Args> row : kRows<Args>) {
    if (const auto& placed = placed_[row.index()]) placed->buffer.write(test_.tensor(row).bytes);
  }
  if (gate_) load_gate(false);
}

template <class Args>
Tensors<Args> CallOf<Args>::outputs() const {
  wait();
  Tensors<Args> got = test_.out;
  for (const RowOf<Args> row : kRows<Args>) {
    const auto& placed = placed_[row.index()];
    if (placed && row->is_written()) got[row].bytes = placed->buffer.read();
  }
  return got;
}

template <class Args>
std::string CallOf<Args>::damage() const {
  wait();
  for (const RowOf<Args> row : kRows<Args>) {
    const auto& placed = placed_[row.index()];
    if (!placed) continue;
    if (const char* where = placed->buffer.breach()) {
      return std::string("wrote ") + where + " of " + row->name;
    }
    if (!row->is_written() && placed->buffer.read() != test_.in[row].bytes) {
      return std::string("changed the input ") + row->name;
    }
  }
  const char* where = workspace_ ? workspace_->breach() : nullptr;
  return where == nullptr ? "" : std::string("wrote ") + where + " of the workspace";
}

template <class Args>
Verdict CallOf<Args>::judge() const {
  const std::string found = damage();
  return found.empty() ? compare(test_, outputs()) : Verdict{Level::kWrong, found};
}

template <class Args>
auto CallOf<Args>::place(const Tensor& tensor) const -> Placed {
  FencedBuffer buffer(target_.memory, tensor.bytes.size(), kit::size_of(tensor.dtype), tensor.edge);
  buffer.write(tensor.bytes);
  const moer_tensor view = tensor.view(buffer.data());
  return {std::move(buffer), view};
}

// The tensors are gone afterwards, since a gate must hold copies.
template <class Args>
void CallOf<Args>::load_gate(bool zeros) {
  if constexpr (kTakesGate) {
    const auto load = [&](const Tensor& tensor) {
      Placed placed = place(tensor);
      if (zeros) placed.buffer.write(std::vector<unsigned char>(tensor.bytes.size(), 0));
      return placed;
    };
    const Placed weight = load(test_.in["gate_weight"]);
    const Placed bias = load(test_.in["gate_bias"]);
    const moer_gate_args args{sizeof(args), &weight.view,
                              test_.in["gate_bias"] ? &bias.view : nullptr, target_.stream};
    if (gate_) {
      target_.refresh_gate(gate_.get(), args);
    } else {
      gate_ = target_.prepare_gate(args);
    }
    args_.gate = gate_.get();
    wait();
  }
}

template <class Args>
void CallOf<Args>::add_gate_and_workspace() {
  if constexpr (kTakesGate) {
    if (test_.in["gate_weight"] && test_.gate_form != GateForm::kInPlace) {
      if (test_.gate_form == GateForm::kRefreshed && target_.refresh_gate) load_gate(true);
      load_gate(false);
    }
    if (!target_.workspace) return;
    moer_workspace_args query{
        sizeof(query),    test_.tokens() + test_.spare_tokens, args_.gate, target_.pool, 0, 1,
        args_.gate_weight};
    target_.workspace(query);
    args_.workspace = reserve_workspace(query.size, query.alignment);
    args_.workspace_size = query.size;
  }
}

template <class Args>
void CallOf<Args>::add_plan_workspace() {
  if constexpr (std::is_same_v<Args, moer_plan_args>) {
    if (!target_.plan_workspace) return;
    const int64_t slots = (test_.tokens() + test_.spare_tokens) * test_.in["ids"].columns;
    moer_plan_size_args query{sizeof(query),
                              slots,
                              args_.num_experts,
                              args_.block_size,
                              args_.empty_slots,
                              target_.pool,
                              0,
                              0,
                              1};
    target_.plan_workspace(query);
    args_.workspace = reserve_workspace(query.workspace_size, query.workspace_alignment);
    args_.workspace_size = query.workspace_size;
  }
}

template <class Args>
void* CallOf<Args>::reserve_workspace(uint64_t size, uint64_t alignment) {
  if (!std::has_single_bit(alignment)) {
    throw Error(MOER_INTERNAL, "the workspace's alignment is " + std::to_string(alignment) +
                                   ", wanted a power of two");
  }
  return workspace_.emplace(target_.memory, size, alignment, Edge::kElementAligned).data();
}

template <class Args>
void CallOf<Args>::wait() const {
  if (target_.synchronize) target_.synchronize();
}

template class CallOf<moer_route_args>;
template class CallOf<moer_logits_args>;
template class CallOf<moer_plan_args>;
template class CallOf<moer_permute_args>;
template class CallOf<moer_combine_args>;

}  // namespace moe_router::conformance
