#include "array_router.hpp"

#include <nanobind/stl/shared_ptr.h>

#include "call.hpp"
#include "gate_lock.hpp"
#include "moe_router/kit/served.hpp"

namespace moe_router::python {
namespace {

// In the nanoseconds of Binding::cost. Getting the GIL back from a busy thread takes milliseconds,
// and so can a team's barrier on a busy machine. A shorter call does not risk that.
constexpr double kWorthTheGil = 16'384;
constexpr double kWorthATeam = 100'000;

template <class Value>
const Value* pointer(const std::optional<Value>& value) {
  return value ? &*value : nullptr;
}

class WithoutDefaultDevice {
 public:
  explicit WithoutDefaultDevice(const Arrays& arrays)
      : arrays_(arrays), popped_(arrays.pop_default_device()) {}
  WithoutDefaultDevice(const WithoutDefaultDevice&) = delete;
  WithoutDefaultDevice& operator=(const WithoutDefaultDevice&) = delete;
  ~WithoutDefaultDevice() {
    if (popped_.is_valid()) arrays_.push_default_device(popped_);
  }

 private:
  const Arrays& arrays_;
  nb::object popped_;
};

class GateTensors {
 public:
  GateTensors(const Arrays& arrays, nb::handle weight_array, nb::handle bias_array)
      : weight(*weight_.take(arrays, weight_array, {.name = "gate_weight", .is_matrix = true})),
        bias(bias_array.is_none() ? nullptr
                                  : bias_.take(arrays, bias_array, {.name = "gate_bias"})) {}

 private:
  Borrowed weight_;
  Borrowed bias_;

 public:
  const moer_tensor& weight;
  const moer_tensor* const bias;
};

// A CPU's workspace stays with its thread. A GPU's comes from the library's allocator, which
// orders its reuse on the stream and knows of graph capture.
void* find_workspace(const Arrays& arrays, const moer_call_workspace_args& wanted, bool on_device,
                     Borrowed& owner) {
  if (wanted.size == 0) return nullptr;
  size_t capacity = wanted.size + wanted.alignment;
  void* memory = nullptr;
  if (on_device) {
    const auto words = static_cast<int64_t>((capacity + sizeof(int32_t) - 1) / sizeof(int32_t));
    memory = owner.make(arrays, MOER_I32, {words}, std::nullopt)->data;
  } else {
    thread_local std::vector<std::byte> buffer;
    if (buffer.size() < capacity) buffer = std::vector<std::byte>(capacity);
    memory = buffer.data();
  }
  return std::align(wanted.alignment, wanted.size, memory, capacity);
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
  const nb::object found = parking_at_exit([&] { return find_arrays_(array, name); });
  return *libraries_.emplace_back(nb::cast<std::shared_ptr<Arrays>>(found));
}

nb::object ArrayRouter::call(const Request& request, bool may_decline) {
  enter_call();
  return with_operation(request.operation, [&]<class Args>(const Args& /*blank*/) -> nb::object {
    Call<Args> call(request, router_.routing());
    const auto [first, name] = call.first();
    const Arrays& arrays = arrays_of(first, name);
    const WithoutDefaultDevice undisturbed(arrays);
    if (!may_decline) return run(arrays, call, call.fill(arrays));
    if (arrays.watches(call.arrays())) return nb::none();
    if (request.gate != nullptr && request.gate->requires_grad &&
        arrays.watches(std::array<nb::handle, 2>{request.gate->weight, request.gate->bias})) {
      return nb::none();
    }
    try {
      Args& args = call.fill(arrays);
      if (thread_limit_ != 0 && call.declines()) return nb::none();
      if (call.load().is_valid() && !arrays.begin_counting(call.load())) return nb::none();
      nb::object outputs = run(arrays, call, args);
      if (!call.written().empty()) arrays.mark_written(call.written());
      return outputs;
    } catch (const OpaqueTensor&) {
      return nb::none();
    }
  });
}

template <class Args>
nb::object ArrayRouter::run(const Arrays& arrays, const Call<Args>& call, Args& args) const {
  const auto stream = arrays.stream();
  args.stream = pointer(stream);
  const double cost = call.cost();
  std::optional<Team> team = team_for(arrays, cost);
  const auto pool = team ? std::optional(team->pool()) : std::nullopt;
  args.pool = pointer(pool);

  std::optional<ReadingGate> reading;
  std::optional<Gate> copied;
  if constexpr (HasGate<Args>) {
    if (args.gate_weight != nullptr && !stream) reading.emplace();
    const Gate* gate = call.gate() != nullptr ? &call.gate()->prepared : nullptr;
    if (gate == nullptr && args.gate_weight != nullptr && !reads_in_place()) {
      gate = &copied.emplace(router_, *args.gate_weight, args.gate_bias, args.stream);
    }
    if (gate != nullptr) {
      args.gate = gate->get();
      args.gate_weight = args.gate_bias = nullptr;
    }
  }
  Borrowed workspace;
  if constexpr (requires { args.workspace; }) {
    const auto wanted = router_.workspace_for(args);
    args.workspace = find_workspace(arrays, wanted, stream.has_value(), workspace);
    args.workspace_size = wanted.size;
  }
  {
    std::optional<GilReleased> unlocked;
    if (!stream && cost >= kWorthTheGil) unlocked.emplace();
    router_.run(args);
    finish(args.stream);
  }
  if (team) team->finish();
  if (!stream) Binding<Args>::check_values(args);
  return call.finish(arrays);
}

bool ArrayRouter::reads_in_place() const {
  return (router_.serves() & MOER_USE_GATE_IN_PLACE) != 0;
}

nb::dict ArrayRouter::serves() const {
  nb::dict served;
  const auto add = [&](std::string_view name) {
    const moer_uses bits = kit::use_named(name);
    if (bits == 0) return;
    served[nb::str(name.data(), name.size())] =
        moer_router_require(router_.get(), bits, nullptr) == MOER_OK;
  };
  for (const auto& row : kit::kRouteTensors) add(row.name);
  for (const kit::UseName& use : kit::kOtherUses) add(use.name);
  return served;
}

// Absent where the host's own pool serves the call.
std::optional<Team> ArrayRouter::team_for(const Arrays& arrays, double cost) const {
  if (thread_limit_ == 0 || !arrays.has_threads()) return std::nullopt;
  if (cost < kWorthATeam) return Team{};
  Team team = arrays.team();
  team.workers = std::min(team.workers, thread_limit_);
  team.cost = std::chrono::nanoseconds(static_cast<int64_t>(std::min(cost, 1e15)));
  if (team.workers > 1 && is_forked_thread()) return std::nullopt;
  return team;
}

// A device that shares the host's memory has no stream on which the caller could wait.
void ArrayRouter::finish(const moer_stream* stream) const {
  if (thread_limit_ == 0 && stream == nullptr) router_.synchronize();
}

GateCopy ArrayRouter::prepare_gate(nb::handle weight, nb::handle bias, const nb::callable& copy) {
  enter_call();
  const Arrays& arrays = arrays_of(weight, "gate_weight");
  const GateTensors given(arrays, weight, bias);
  const auto stream = arrays.stream();
  const auto copy_of = [&](nb::handle array) {
    return array.is_none() ? nb::none() : arrays.perform([&] { return copy(array); });
  };
  GateCopy gate{&arrays, copy_of(weight), copy_of(bias),
                Gate(router_, given.weight, given.bias, pointer(stream))};
  finish(pointer(stream));
  return gate;
}

void ArrayRouter::refresh_gate(GateCopy& gate, nb::handle weight, nb::handle bias,
                               const nb::callable& overwrite) {
  enter_call();
  const GateTensors given(*gate.arrays, weight, bias);
  const WritingGate writing;
  const auto stream = gate.arrays->stream();
  gate.prepared.refresh(given.weight, given.bias, pointer(stream));
  finish(pointer(stream));
  gate.arrays->perform([&] {
    overwrite(gate.weight, weight);
    if (!bias.is_none()) overwrite(gate.bias, bias);
  });
}

}  // namespace moe_router::python
