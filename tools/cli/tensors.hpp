// Between the tensors of files, which go by name, and the cases that the harness calls.
#pragma once

#include "cases/case.hpp"
#include "checkpoint/safetensors.hpp"

namespace moe_router::cli {

using checkpoint::StoredTensors;
using checkpoint::Tensors;
using conformance::Case;

struct OutputRequest {
  std::vector<std::string> extras;  // beyond ids and weights
  moer_dtype ids_dtype = MOER_I32;
};

// What --emit can name.
std::vector<std::string> extra_output_names();

// The file's tensors, which must all be inputs of a call.
StoredTensors open_inputs(const checkpoint::SafetensorsFile& file);

// Refuses the types and shapes that a call would, and reads no data. Returns the number of tokens.
int64_t check_inputs(const moer_routing& routing, const StoredTensors& inputs);

// Reads these inputs into a case that has no outputs yet. What a TokenInput takes gets no data.
Case case_of(const moer_routing& routing, const StoredTensors& inputs);
void add_outputs(Case& call, const OutputRequest& request);

// Under the names that files and --emit give them.
template <class Args>
std::string_view file_name(const kit::TensorRow<Args>& row) {
  return std::string_view(row.name) == "logits_out" ? "logits" : row.name;
}

checkpoint::Tensor for_file(conformance::Tensor tensor);

template <class Args>
Tensors for_file(conformance::Tensors<Args> outputs) {
  Tensors tensors;
  for (const auto& row : conformance::kRows<Args>) {
    if (outputs[row]) tensors.emplace(file_name(row), for_file(std::move(outputs[row])));
  }
  return tensors;
}

// Such as "bf16 logits".
std::string describe_rows(const Case& call);

}  // namespace moe_router::cli
