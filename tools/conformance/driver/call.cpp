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
  if constexpr (requires { args_.gate; }) {
    if (test_.in["gate_weight"] && test_.gate_form != GateForm::kInPlace) {
      if (test_.gate_form == GateForm::kRefreshed && target_.refresh_gate) load_gate(true);
      load_gate(false);
    }
  }
  add_projections();
  add_workspace();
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
  for (size_t i = 0; i < projections_.size(); ++i) {
    for (size_t part = 0; part < kit::kProjectionParts.size(); ++part) {
      const FencedBuffer& buffer = projections_[i].buffers[part];
      if (buffer.breach() == nullptr &&
          buffer.read() == test_.projections[i].parts[part].memory.bytes)
        continue;
      return std::string("wrote in or beside a projection's ") + kit::kProjectionParts[part].name;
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

template <class Args>
auto CallOf<Args>::place(const Projection& projection) const -> PlacedProjection {
  PlacedProjection placed{{}, kit::sized<moer_projection>()};
  for (size_t i = 0; i < projection.parts.size(); ++i) {
    const Stack& stack = projection.parts[i];
    placed.buffers.push_back(place(stack.memory).buffer);
    placed.view.*kit::kProjectionParts[i].member = stack.view(placed.buffers.back().data());
  }
  std::ranges::copy(projection.block, placed.view.block);
  return placed;
}

// The tensors are gone afterwards, since a gate must hold copies.
template <class Args>
void CallOf<Args>::load_gate(bool zeros) {
  if constexpr (requires { args_.gate; }) {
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
void CallOf<Args>::add_projections() {
  if constexpr (kit::HasProjections<Args>) {
    for (const Projection& each : test_.projections) projections_.push_back(place(each));
    for (size_t i = 0; i < projections_.size(); ++i) {
      if (test_.projections[i])
        args_.*kit::Operation<Args>::kProjections[i].member = &projections_[i].view;
    }
  }
}

template <class Args>
kit::WorkspaceNeed CallOf<Args>::ask_workspace() const {
  using Operation = kit::Operation<Args>;
  const int64_t tokens = test_.tokens() + test_.spare_tokens;
  if constexpr (Operation::kWorkspace == kit::WorkspaceSlot::kRoute) {
    moer_workspace_args query{sizeof(query),    tokens, args_.gate, args_.pool, 0, 1,
                              args_.gate_weight};
    if (target_.workspace) target_.workspace(query);
    return {query.size, query.alignment};
  } else if constexpr (Operation::kWorkspace == kit::WorkspaceSlot::kPlan) {
    moer_plan_size_args query{sizeof(query),
                              tokens * args_.ids->shape[1],
                              args_.num_experts,
                              args_.block_size,
                              args_.empty_slots,
                              args_.pool,
                              0,
                              0,
                              1};
    if (target_.plan_workspace) target_.plan_workspace(query);
    return {query.workspace_size, query.workspace_alignment};
  } else {
    // An engine asks before its tensors exist.
    Args call = args_;
    std::array<moer_tensor, kRows<Args>.size()> shapes{};
    for (const RowOf<Args> row : kRows<Args>) {
      if (call.*row->member == nullptr) continue;
      moer_tensor& shape = shapes[row.index()] = test_.tensor(row).view(nullptr);
      if (row->rows == kit::Dim::kTokens) shape.shape[0] = tokens;
      call.*row->member = &shape;
    }
    moer_call_workspace_args query{sizeof(query), Operation::kName, &call, 0, 1};
    if (target_.call_workspace && tokens > 0) target_.call_workspace(query);
    return {query.size, query.alignment};
  }
}

template <class Args>
void CallOf<Args>::add_workspace() {
  if constexpr (requires { args_.workspace; }) {
    const auto [size, alignment] = ask_workspace();
    if (!std::has_single_bit(alignment)) {
      throw Error(MOER_INTERNAL, "the workspace's alignment is " + std::to_string(alignment) +
                                     ", wanted a power of two");
    }
    args_.workspace =
        workspace_.emplace(target_.memory, size, alignment, Edge::kElementAligned).data();
    args_.workspace_size = size;
    // Canaries vanish when multiplied by zero. These bytes are NaN, or -1.
    if (test_.seed % 2 == 1) workspace_->write(std::vector<unsigned char>(size, 0xFF));
  }
}

template <class Args>
void CallOf<Args>::wait() const {
  if (target_.synchronize) target_.synchronize();
}

#define MOER_INSTANTIATE(name) template class CallOf<moer_##name##_args>;
MOER_FOR_EACH_OPERATION(MOER_INSTANTIATE)

}  // namespace moe_router::conformance
