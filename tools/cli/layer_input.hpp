// What `--layer N` takes from the model's folder.
#pragma once

#include "moe_router/router.hpp"
#include "tensors.hpp"

namespace moe_router::cli {

// Adds the tensors of the config's layer that this call needs and `inputs` lacks, and scales
// the gate as the model does.
StoredTensors with_layer_tensors(const Config& config, StoredTensors inputs);

// The layer's tensors for a made input. None, if the config names no layer or no weights are there.
// With a `hidden_size` of 0 they leave out the gate.
StoredTensors layer_tensors_for_random(const Config& config, int64_t hidden_size);

}  // namespace moe_router::cli
