#include "array_router.hpp"

#include <nanobind/stl/shared_ptr.h>

#include <algorithm>

#include "outputs.hpp"

namespace moe_router::python {
namespace {

using Args = moer_route_args;

struct InputSlot {
  Input input;
  const char* name;
  const moer_tensor* Args::*slot;
};

constexpr std::array<InputSlot, 12> kInputSlots{{
    {kLogits, "logits", &Args::logits},
    {kHiddenStates, "hidden_states", &Args::hidden_states},
    {kCorrectionBias, "correction_bias", &Args::correction_bias},
    {kExpertScale, "expert_scale", &Args::expert_scale},
    {kForcedIds, "forced_ids", &Args::forced_ids},
    {kTokenIds, "token_ids", &Args::token_ids},
    {kTokenToExperts, "token_to_experts", &Args::token_to_experts},
    {kLogicalToPhysical, "logical_to_physical", &Args::logical_to_physical},
    {kReplicaCount, "replica_count", &Args::replica_count},
    {kNumValidTokens, "num_valid_tokens", &Args::num_valid_tokens},
    {kPaddingMask, "padding_mask", &Args::padding_mask},
    {kExpertLoad, "expert_load", &Args::expert_load},
}};

// Below this many logits a call takes some tens of microseconds, and getting the GIL back from a
// busy thread would take milliseconds.
constexpr int64_t kLogitsWorthTheGil = 32768;
// A gate's multiply-adds that cost about as much as selecting from one logit.
constexpr int64_t kProductsPerLogit = 32;

template <class Value>
const Value* pointer(const std::optional<Value>& value) {
  return value ? &*value : nullptr;
}

[[noreturn]] void refuse(const char* message) { throw Error(MOER_INVALID_ARGUMENT, message); }

class GateTensors {
 public:
  GateTensors(const Arrays& arrays, nb::handle weight_array, nb::handle bias_array)
      : weight(*weight_.take(arrays, weight_array, "gate_weight")),
        bias(bias_.take(arrays, bias_array, "gate_bias")) {}

 private:
  Borrowed weight_;
  Borrowed bias_;

 public:
  const moer_tensor& weight;
  const moer_tensor* const bias;
};

// A CPU's workspace stays with its thread. A GPU's comes from the library's allocator, which
// orders its reuse on the stream and knows of graph capture.
void* find_workspace(const Arrays& arrays, const moer_workspace_args& wanted, bool on_device,
                     nb::object& owner) {
  if (wanted.size == 0) return nullptr;
  size_t room = wanted.size + wanted.alignment;
  void* memory = nullptr;
  if (on_device) {
    const std::array words{static_cast<int64_t>((room + sizeof(int32_t) - 1) / sizeof(int32_t))};
    Allocation allocation = arrays.empty(words, MOER_I32);
    owner = std::move(allocation.array);
    memory = allocation.data;
  } else {
    thread_local std::vector<std::byte> buffer;
    if (buffer.size() < room) buffer = std::vector<std::byte>(room);
    memory = buffer.data();
  }
  return std::align(wanted.alignment, wanted.size, memory, room);
}

Router open(const Config& config, const Arrays* device) {
  const auto stream = device != nullptr ? device->stream() : std::nullopt;
  return Router(config, pointer(stream));
}

}  // namespace

ArrayRouter::ArrayRouter(const Config& config, nb::callable find_arrays, const Arrays* device)
    : router_(open(config, device)), find_arrays_(std::move(find_arrays)) {}

const Arrays& ArrayRouter::arrays_of(nb::handle array, const char* name) {
  for (const auto& known : libraries_) {
    if (known->holds(array)) return *known;
  }
  const bool host_memory = (router_.backend_info().flags & MOER_INFO_HOST_MEMORY) != 0;
  auto found = nb::cast<std::shared_ptr<Arrays>>(find_arrays_(array, name, host_memory));
  return *libraries_.emplace_back(std::move(found));
}

const Arrays& ArrayRouter::arrays_of(const Request& request) {
  if (!request.inputs[kLogits].is_none()) return arrays_of(request.inputs[kLogits], "logits");
  if (request.inputs[kHiddenStates].is_none()) refuse("a call needs logits or hidden_states");
  return arrays_of(request.inputs[kHiddenStates], "hidden_states");
}

nb::object ArrayRouter::try_route(const Request& request) {
  const Arrays& arrays = arrays_of(request);
  if (arrays.watches(request.inputs, request.gate != nullptr && request.gate->requires_grad)) {
    return nb::none();
  }
  try {
    return route(arrays, request);
  } catch (const OpaqueTensor&) {
    return nb::none();
  }
}

nb::tuple ArrayRouter::route(const Request& request) { return route(arrays_of(request), request); }

nb::tuple ArrayRouter::route(const Arrays& arrays, const Request& request) {
  auto args = sized<Args>();
  std::array<Borrowed, kInputCount> borrowed;
  for (const auto& [input, name, slot] : kInputSlots) {
    const auto access = input == kExpertLoad ? Borrowed::Access::kAdd : Borrowed::Access::kRead;
    args.*slot = borrowed[input].take(arrays, request.inputs[input], name, access);
  }
  const int64_t tokens = (args.logits != nullptr ? args.logits : args.hidden_states)->shape[0];

  const Outputs outputs(router_.routing(), request.emit, request.i64_ids);
  std::array<moer_tensor, Outputs::kMax> tensors;
  nb::tuple_builder results(outputs.list().size());
  moer_tensor* tensor = tensors.data();
  for (const Output& output : outputs.list()) {
    if (args.*output.slot != nullptr) refuse("expert_load is both given and named in emit");
    const std::array shape{tokens, output.width};
    Allocation made = arrays.empty(std::span(shape).last(output.per_token ? 2 : 1), output.dtype);
    if (!output.per_token) made.array[nb::ellipsis()] = 0;
    *tensor = output.per_token ? matrix(made.data, output.dtype, tokens, output.width)
                               : vector(made.data, output.dtype, output.width);
    args.*output.slot = tensor++;
    results.put(std::move(made.array));
  }

  const auto stream = arrays.stream();
  args.stream = pointer(stream);
  if (request.inputs[kGateWeight].is_none() && request.inputs[kGateBias].is_none()) {
    if (request.gate != nullptr) args.gate = request.gate->gate.get();
    run(arrays, args, tokens);
  } else {
    SpareGate spare = take_spare_gate(arrays, request, args.stream);
    args.gate = spare.gate.get();
    run(arrays, args, tokens);
    spare_gates_.push_back(std::move(spare));
  }
  borrowed[kExpertLoad].write_back(request.inputs[kExpertLoad]);
  return results.commit();
}

// Nothing tells us whether a weight has changed since the last call, so it is read again.
ArrayRouter::SpareGate ArrayRouter::take_spare_gate(const Arrays& arrays, const Request& request,
                                                    const moer_stream* stream) {
  if (request.gate != nullptr) refuse("a prepared gate excludes gate_weight and gate_bias");
  if (request.inputs[kGateWeight].is_none()) refuse("gate_bias needs gate_weight");
  const GateTensors given(arrays, request.inputs[kGateWeight], request.inputs[kGateBias]);
  const SpareKey key{given.weight.shape[1], given.weight.dtype,
                     given.bias != nullptr ? given.bias->dtype : 0,
                     stream != nullptr ? stream->handle : nullptr};
  const auto found = std::find_if(spare_gates_.begin(), spare_gates_.end(),
                                  [&](const SpareGate& spare) { return spare.key == key; });
  if (found == spare_gates_.end()) return {key, Gate(router_, given.weight, given.bias, stream)};
  found->gate.refresh(given.weight, given.bias, stream);
  SpareGate spare = std::move(*found);
  spare_gates_.erase(found);
  return spare;
}

void ArrayRouter::run(const Arrays& arrays, Args args, int64_t tokens) const {
  auto team = thread_limit_ > 0 ? arrays.team() : std::nullopt;
  if (team) team->workers = std::min(team->workers, thread_limit_);
  const auto pool = team ? std::optional(team->pool()) : std::nullopt;
  args.pool = pointer(pool);

  const bool on_device = args.stream != nullptr;
  const moer_workspace_args wanted = router_.workspace(tokens, args.gate, args.pool);
  nb::object workspace_owner;
  args.workspace = find_workspace(arrays, wanted, on_device, workspace_owner);
  args.workspace_size = wanted.size;

  const int64_t hidden = args.hidden_states != nullptr ? args.hidden_states->shape[1] : 0;
  const int64_t per_token = router_.routing().num_experts * (1 + hidden / kProductsPerLogit);
  std::optional<nb::gil_scoped_release> unlocked;
  if (!on_device && tokens >= kLogitsWorthTheGil / per_token) unlocked.emplace();
  router_.route(args);
  finish(args.stream);
}

// A device that shares the host's memory has no stream on which the caller could wait.
void ArrayRouter::finish(const moer_stream* stream) const {
  if (thread_limit_ == 0 && stream == nullptr) router_.synchronize();
}

PreparedGate ArrayRouter::prepare_gate(nb::handle weight, nb::handle bias) {
  const Arrays& arrays = arrays_of(weight, "gate_weight");
  const GateTensors given(arrays, weight, bias);
  const auto stream = arrays.stream();
  PreparedGate prepared{Gate(router_, given.weight, given.bias, pointer(stream))};
  finish(pointer(stream));
  return prepared;
}

void ArrayRouter::refresh_gate(PreparedGate& gate, nb::handle weight, nb::handle bias) {
  const Arrays& arrays = arrays_of(weight, "gate_weight");
  const GateTensors given(arrays, weight, bias);
  const auto stream = arrays.stream();
  gate.gate.refresh(given.weight, given.bias, pointer(stream));
  finish(pointer(stream));
}

}  // namespace moe_router::python
