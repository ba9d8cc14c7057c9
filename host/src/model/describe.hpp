// A known family's layers, settings, tensors and notes, from its keys.
#pragma once

#include "model/identify.hpp"
#include "model/model.hpp"

namespace moe_router::model {

// It leaves `origin` empty.
Model describe(const Identified& model, std::optional<int64_t> layer);

}  // namespace moe_router::model
