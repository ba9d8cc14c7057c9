#include "tensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "cases/typical.hpp"
#include "checks/call.hpp"
#include "moe_router/router.hpp"
#include "text/text.hpp"
#include "token_input.hpp"

namespace moe_router::cli {
namespace {

constexpr const auto& kRows = conformance::kRows<moer_route_args>;

using checks::refuse_call;

// With no data.
moer_tensor shaped_as(const std::string& name, moer_dtype dtype, const checkpoint::Shape& shape) {
  if (shape.size() > 2) {
    refuse_call(fmt::format(
        "{} has shape {}, wanted at most two dimensions: tokens go in the first", name, shape));
  }
  // It could claim any number of rows, and the outputs would get as many.
  if (shape.size() == 2 && shape[1] == 0) {
    refuse_call(fmt::format("{} has shape {}, wanted at least one column", name, shape));
  }
  return shape.size() == 2 ? matrix(nullptr, dtype, shape[0], shape[1])
                           : vector(nullptr, dtype, shape.empty() ? 1 : shape[0]);
}

conformance::Tensor read(const std::string& name, const checkpoint::StoredTensor& stored) {
  const moer_tensor form = shaped_as(name, stored.dtype, stored.shape);
  const int64_t columns = form.rank == 2 ? form.shape[1] : 1;
  conformance::Tensor tensor{
      form.dtype, form.rank, form.shape[0], columns, columns, conformance::Edge::kAligned, {}};
  if (TokenInput::takes(name)) return tensor;
  const std::vector<std::byte> bytes = stored.read().bytes;
  const auto* first = reinterpret_cast<const unsigned char*>(bytes.data());
  tensor.bytes.assign(first, first + bytes.size());
  return tensor;
}

void check_rows_and_gate(const moer_route_args& in) {
  if (in.logits == nullptr && in.hidden_states == nullptr) {
    refuse_call("the input has neither logits nor hidden_states");
  }
  if (in.gate_weight != nullptr) return;
  if (in.gate_bias != nullptr) refuse_call("the input has gate_bias but no gate_weight");
  if (in.logits == nullptr) {
    refuse_call(
        "the input has hidden_states but no gate_weight; add it, or take a model's with --layer");
  }
}

// The router would refuse these too, but in terms of a `uses` list that the user never wrote.
void check_companions(const Case& call) {
  const auto is_there = [&](std::string_view name) {
    const auto* row = kit::find_row<moer_route_args>(name);
    return row != nullptr && call.tensor(*row);
  };
  for (const auto& row : kRows) {
    if (!call.tensor(row) || row.needs[0].empty() || std::ranges::any_of(row.needs, is_there))
      continue;
    refuse_call(fmt::format("{} needs {}{}{} in the input", row.name, row.needs[0],
                            row.needs[1].empty() ? "" : " or ", row.needs[1]));
  }
}

}  // namespace

std::vector<std::string> extra_output_names() {
  std::vector<std::string> names;
  for (const auto& row : kRows) {
    if (row.is_written() && !row.required) names.emplace_back(file_name(row));
  }
  return names;
}

StoredTensors open_inputs(const checkpoint::SafetensorsFile& file) {
  std::vector<std::string_view> known;
  for (const auto& row : kRows) {
    if (!row.is_written()) known.emplace_back(row.name);
  }
  for (const auto& [name, entry] : file.entries()) {
    if (std::ranges::find(known, name) == known.end()) {
      refuse_at(file.name(), fmt::format("unknown tensor {}; the nearest known name is {}",
                                         in_quotes(name), nearest(name, known)));
    }
  }
  StoredTensors inputs;
  for (const auto& [name, entry] : file.entries()) inputs[name] = file.tensor(name);
  return inputs;
}

int64_t check_inputs(const moer_routing& routing, const StoredTensors& inputs) {
  auto args = sized<moer_route_args>();
  std::map<std::string, moer_tensor> forms;
  for (const auto& [name, stored] : inputs) {
    forms[name] = shaped_as(name, stored.dtype, stored.shape);
    args.*kit::find_row<moer_route_args>(name)->member = &forms[name];
  }
  check_rows_and_gate(args);
  const int64_t tokens = (args.logits != nullptr ? args.logits : args.hidden_states)->shape[0];
  const int64_t slots = kit::extent(kit::Dim::kSlots, routing);
  const moer_tensor weights = matrix(nullptr, MOER_F32, tokens, slots);
  const moer_tensor ids = matrix(nullptr, MOER_I32, tokens, slots);
  args.weights = &weights;
  args.ids = &ids;
  checks::check_shapes(routing, args);
  return tokens;
}

Case case_of(const moer_routing& routing, const StoredTensors& inputs) {
  Case call{.routing = routing};
  for (const auto& [name, stored] : inputs) {
    call.in[*kit::find_row<moer_route_args>(name)] = read(name, stored);
  }
  return call;
}

void add_outputs(Case& call, const OutputRequest& request) {
  for (const auto& row : kRows) {
    const bool asked = std::ranges::find(request.extras, file_name(row)) != request.extras.end();
    if (!row.is_written() || !(row.required || asked)) continue;
    conformance::add_output(call, row, 0,
                            row.member == &moer_route_args::ids ? request.ids_dtype : 0);
  }
  check_companions(call);
}

checkpoint::Tensor for_file(conformance::Tensor tensor) {
  checkpoint::Shape shape{tensor.rows, tensor.columns};
  shape.resize(tensor.rank);
  const auto bytes = std::as_bytes(std::span(tensor.bytes));
  return {tensor.dtype, shape, {bytes.begin(), bytes.end()}};
}

std::string describe_rows(const Case& call) {
  const char* table = call.in["token_to_experts"] ? ", with a token table" : "";
  if (const auto& logits = call.in["logits"]) {
    return fmt::format("{} logits{}", kit::dtype_row(logits.dtype).name, table);
  }
  const auto& hidden = call.in["hidden_states"];
  return fmt::format("{} hidden states of width {}, through the gate{}",
                     kit::dtype_row(hidden.dtype).name, hidden.columns, table);
}

}  // namespace moe_router::cli
