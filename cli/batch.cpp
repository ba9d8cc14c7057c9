#include "batch.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/safetensors.hpp"
#include "moe_router/kit/floats.hpp"
#include "text/text.hpp"

namespace moe_router::cli {
namespace {

using checkpoint::Shape;
using Args = moer_route_args;
using Slot = const moer_tensor* Args::*;

constexpr std::array<std::pair<std::string_view, Slot>, 13> kInputs{{
    {"logits", &Args::logits},
    {"hidden_states", &Args::hidden_states},
    {"gate_weight", nullptr},
    {"gate_bias", nullptr},
    {"correction_bias", &Args::correction_bias},
    {"expert_scale", &Args::expert_scale},
    {"forced_ids", &Args::forced_ids},
    {"token_ids", &Args::token_ids},
    {"token_to_experts", &Args::token_to_experts},
    {"logical_to_physical", &Args::logical_to_physical},
    {"replica_count", &Args::replica_count},
    {"num_valid_tokens", &Args::num_valid_tokens},
    {"padding_mask", &Args::padding_mask},
}};

Shape per_slot(const moer_routing& routing, int64_t tokens) {
  return {tokens, routing.top_k + routing.num_fused_shared_experts};
}
Shape per_pick(const moer_routing& routing, int64_t tokens) { return {tokens, routing.top_k}; }
Shape per_expert(const moer_routing& routing, int64_t tokens) {
  return {tokens, routing.num_experts};
}
Shape per_replica(const moer_routing& routing, int64_t /*tokens*/) {
  return {routing.num_physical_experts};
}

struct Output {
  const char* name;
  Slot slot;
  moer_dtype dtype;
  Shape (*shape)(const moer_routing&, int64_t tokens);
  bool extra = true;
};

constexpr std::array kOutputs{
    Output{"weights", &Args::weights, MOER_F32, per_slot, false},
    Output{"ids", &Args::ids, MOER_I32, per_slot, false},
    Output{"logical_ids", &Args::logical_ids, MOER_I32, per_pick},
    Output{"packed", &Args::packed, MOER_I32, per_slot},
    Output{"expert_load", &Args::expert_load, MOER_I32, per_replica},
    Output{"logits", &Args::logits_out, MOER_F32, per_expert},
};

[[noreturn]] void refuse(const std::string& reason) { throw Error(MOER_INVALID_ARGUMENT, reason); }

moer_tensor view_of(const std::string& name, const Tensor& tensor, const void* data) {
  const Shape& shape = tensor.shape;
  if (shape.size() > 2) {
    refuse(fmt::format("{} has shape {}, wanted at most two dimensions: tokens go in the first",
                       name, checkpoint::shape_text(shape)));
  }
  if (shape.size() == 2) return matrix(data, tensor.dtype, shape[0], shape[1]);
  return vector(data, tensor.dtype, shape.empty() ? 1 : shape[0]);
}

}  // namespace

std::vector<std::string> extra_output_names() {
  std::vector<std::string> names;
  for (const Output& output : kOutputs) {
    if (output.extra) names.emplace_back(output.name);
  }
  return names;
}

Tensors read_inputs(const std::string& path) {
  std::array<std::string_view, kInputs.size()> known;
  std::transform(kInputs.begin(), kInputs.end(), known.begin(), [](auto row) { return row.first; });
  const checkpoint::SafetensorsFile file(path);
  for (const auto& [name, entry] : file.entries()) {
    if (std::find(known.begin(), known.end(), name) == known.end()) {
      checkpoint::refuse_file(path, fmt::format("unknown tensor {}; the nearest known name is {}",
                                                in_quotes(name), nearest(name, known)));
    }
  }
  Tensors inputs;
  for (const auto& [name, entry] : file.entries()) inputs[name] = file.read(name);
  return inputs;
}

std::vector<std::string> uses_of(const Tensors& inputs, const OutputRequest& request) {
  std::vector<std::string> names = request.extras;
  std::replace(names.begin(), names.end(), std::string("logits"), std::string("logits_out"));
  if (request.ids_dtype == MOER_I64) names.emplace_back("i64_ids");
  for (const auto& [name, tensor] : inputs) {
    if (name != "logits" && name != "correction_bias") names.push_back(name);
  }
  return names;
}

Batch::Batch(const Router& router, Tensors inputs, const OutputRequest& request) : router_(router) {
  const char* rows_name = inputs.contains("logits") ? "logits" : "hidden_states";
  if (!inputs.contains(rows_name)) refuse("the input has neither logits nor hidden_states");
  const Tensor& rows = inputs.at(rows_name);
  // An empty tensor can claim any number of rows, and the host will refuse its shape.
  total_rows_ = tokens_ = rows.bytes.empty() || rows.shape.size() != 2 ? 0 : rows.shape[0];
  for (const auto& [name, slot] : kInputs) {
    const auto input = inputs.extract(std::string(name));  // frees the host's copy as we go
    if (input.empty()) continue;
    const moer_tensor* view = upload(inputs_, input.key(), input.mapped());
    if (slot != nullptr) args_.*slot = view;
  }
  rows_ = &inputs_.at(rows_name);
  prepare_gate();
  add_outputs(request);
  reserve_workspace();
}

const moer_tensor* Batch::upload(Residents& residents, const std::string& name,
                                 const Tensor& tensor) {
  DeviceBuffer memory(router_, tensor.bytes.size());
  memory.upload(tensor.bytes.data());
  const moer_tensor view = view_of(name, tensor, memory.data());
  return &residents.emplace(name, Resident{std::move(memory), view}).first->second.view;
}

void Batch::prepare_gate() {
  const auto weight = inputs_.find("gate_weight");
  const auto bias = inputs_.find("gate_bias");
  if (weight != inputs_.end()) {
    gate_.emplace(router_, weight->second.view,
                  bias == inputs_.end() ? nullptr : &bias->second.view);
    args_.gate = gate_->get();
  } else if (bias != inputs_.end()) {
    refuse("the input has gate_bias but no gate_weight");
  } else if (args_.logits == nullptr) {
    refuse(
        "the input has hidden_states but no gate_weight; add it, or take a model's with --layer");
  }
}

void Batch::add_outputs(const OutputRequest& request) {
  const auto& extras = request.extras;
  for (const Output& output : kOutputs) {
    if (output.extra && std::find(extras.begin(), extras.end(), output.name) == extras.end()) {
      continue;
    }
    const moer_dtype dtype = output.slot == &Args::ids ? request.ids_dtype : output.dtype;
    args_.*output.slot = upload(outputs_, output.name,
                                checkpoint::zeros(dtype, output.shape(router_.routing(), tokens_)));
  }
}

void Batch::reserve_workspace() {
  const moer_workspace_args needs = router_.workspace(tokens_, args_.gate);
  args_.workspace_size = needs.size;
  if (needs.size == 0) return;
  size_t room = needs.size + needs.alignment;
  args_.workspace = workspace_.emplace(router_, room).data();
  std::align(needs.alignment, needs.size, args_.workspace, room);
}

void Batch::rotate(int64_t tokens) {
  tokens_ = rows_->view.shape[0] = tokens;
  if (args_.token_ids != nullptr) {
    token_ids_ = &inputs_.at("token_ids");
    token_ids_->view.shape[0] = tokens;
  }
  for (auto& [name, output] : outputs_) {
    if (output.view.rank == 2) output.view.shape[0] = tokens;
  }
  reserve_workspace();
}

void Batch::route(int64_t calls) {
  std::array<char, 1024> message{};
  moer_error error{sizeof(error), message.data(), message.size()};
  moer_tensor& rows = rows_->view;
  auto* const first_row = static_cast<std::byte*>(rows_->memory.data());
  const int64_t row_size = tokens_ == 0 ? 0 : rows.row_stride * kit::size_of(rows.dtype);
  for (int64_t call = 0; call < calls; ++call) {
    if (next_row_ + tokens_ > total_rows_) next_row_ = 0;
    rows.data = first_row + next_row_ * row_size;
    if (token_ids_ != nullptr) {
      token_ids_->view.data = static_cast<std::byte*>(token_ids_->memory.data()) +
                              next_row_ * kit::size_of(token_ids_->view.dtype);
    }
    next_row_ += tokens_;
    const moer_status status = moer_route(router_.get(), &args_, &error);
    if (status != MOER_OK) throw Error(status, message.data());
  }
  router_.synchronize();
}

Tensors Batch::outputs() const {
  Tensors tensors;
  for (const auto& [name, output] : outputs_) {
    const moer_tensor& view = output.view;
    Tensor& tensor = tensors[name];
    tensor = checkpoint::zeros(view.dtype, Shape(view.shape, view.shape + view.rank));
    if (tensor.bytes.empty()) continue;
    detail::call(moer_device_copy, router_.get(), tensor.bytes.data(), view.data,
                 tensor.bytes.size(), MOER_COPY_TO_HOST, nullptr);
  }
  return tensors;
}

}  // namespace moe_router::cli
