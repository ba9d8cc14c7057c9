#include "driver/call.hpp"

#include <bit>

#include "moe_router/kit/floats.hpp"
#include "moe_router/kit/structs.hpp"

namespace moe_router::conformance {

Call::Call(const Case& test, const Target& target) : test_(test), target_(target) {
  args_.struct_size = sizeof(args_);
  args_.stream = target.stream;
  args_.pool = target.pool;
  const auto add = [&](const auto& field, const Tensor& tensor, bool is_input) {
    if (!tensor || field.argument == nullptr) return;
    args_.*field.argument = &placed_.emplace_back(place(field.name, tensor, is_input)).view;
  };
  for (const auto& field : kInputs) add(field, test_.in.*field.tensor, true);
  for (const auto& field : kOutputs) add(field, test_.out.*field.tensor, false);
  if (test.in.gate_weight) {
    if (test.refresh_gate && target.refresh_gate) load_gate(true);
    load_gate(false);
  }
  if (target.workspace) add_workspace();
}

void Call::reload(const Case& test) {
  const auto same_layout = [&](const Tensor& a, const Tensor& b) {
    return a.describe() == b.describe();
  };
  bool fits = true;
  for (const auto& field : kInputs)
    fits &= same_layout(test.in.*field.tensor, test_.in.*field.tensor);
  for (const auto& field : kOutputs)
    fits &= same_layout(test.out.*field.tensor, test_.out.*field.tensor);
  if (!fits) throw Error(MOER_INVALID_ARGUMENT, "a reloaded case must keep its shapes and types");
  wait();
  test_ = test;
  for (const Placed& placed : placed_) placed.buffer.write(placed.tensor->bytes);
  if (gate_) load_gate(false);
}

Outputs Call::outputs() const {
  wait();
  Outputs got = test_.out;
  for (const auto& field : kOutputs) {
    for (const Placed& placed : placed_) {
      if (placed.tensor == &(test_.out.*field.tensor))
        (got.*field.tensor).bytes = placed.buffer.read();
    }
  }
  return got;
}

std::string Call::damage() const {
  wait();
  for (const Placed& placed : placed_) {
    if (const char* where = placed.buffer.breach()) {
      return std::string("wrote ") + where + " of " + placed.name;
    }
    if (placed.is_input && placed.buffer.read() != placed.tensor->bytes) {
      return std::string("changed the input ") + placed.name;
    }
  }
  const char* where = workspace_ ? workspace_->breach() : nullptr;
  return where == nullptr ? "" : std::string("wrote ") + where + " of the workspace";
}

Verdict Call::judge() const {
  const std::string found = damage();
  return found.empty() ? compare(test_, outputs()) : Verdict{Level::kWrong, found};
}

Call::Placed Call::place(const char* name, const Tensor& tensor, bool is_input) const {
  FencedBuffer buffer(target_.memory, tensor.bytes.size(), kit::size_of(tensor.dtype), tensor.edge);
  buffer.write(tensor.bytes);
  const moer_tensor view = tensor.view(buffer.data());
  return {name, &tensor, is_input, std::move(buffer), view};
}

// The tensors are gone afterwards, since a gate must hold copies.
void Call::load_gate(bool zeros) {
  const auto load = [&](const Tensor& tensor) {
    Placed placed = place("", tensor, true);
    if (zeros) placed.buffer.write(std::vector<unsigned char>(tensor.bytes.size(), 0));
    return placed;
  };
  const Placed weight = load(test_.in.gate_weight);
  const Placed bias = load(test_.in.gate_bias);
  const moer_gate_args args{sizeof(args), &weight.view, test_.in.gate_bias ? &bias.view : nullptr,
                            target_.stream};
  if (gate_) {
    target_.refresh_gate(gate_.get(), args);
  } else {
    gate_ = target_.prepare_gate(args);
  }
  args_.gate = gate_.get();
  wait();
}

void Call::add_workspace() {
  moer_workspace_args query{sizeof(query), test_.tokens(), args_.gate, target_.pool, 0, 1, nullptr};
  // A workspace for more rows must serve too.
  if (test_.seed % 4 == 0) query.max_tokens += static_cast<int64_t>(test_.seed % 5000);
  target_.workspace(query);
  if (!std::has_single_bit(query.alignment)) {
    throw Error(MOER_INTERNAL, "the workspace's alignment is " + std::to_string(query.alignment) +
                                   ", wanted a power of two");
  }
  workspace_ = std::make_unique<FencedBuffer>(target_.memory, query.size, query.alignment,
                                              Edge::kElementAligned);
  args_.workspace = workspace_->data();
  args_.workspace_size = query.size;
}

void Call::wait() const {
  if (target_.synchronize) target_.synchronize();
}

Verdict check(const Case& test, const Target& target) {
  const Call call(test, target);
  target.route(call.args());
  return call.judge();
}

}  // namespace moe_router::conformance
