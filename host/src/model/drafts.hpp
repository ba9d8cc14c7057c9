// Draft layers, which predict further tokens (MTP). Their numbers follow the model's own layers.
#pragma once

#include "model/layers.hpp"

namespace moe_router::model {

struct Drafts {
  std::string_view model_types;  // with spaces between them
  Count count;
  // One entry per draft layer. `first` is the first one's number.
  LayerKinds (*rule)(const Keys& keys, int64_t first, int64_t count);
  // Where a checkpoint keeps draft {}, counted from 0. Empty if the model's own stack goes on.
  std::string_view stack{};
  // Keys that, if above 0, give the drafts another E and k.
  std::string_view experts{};
  std::string_view top_k{};
};

// The row for a family. One without draft layers gets a row that counts none.
const Drafts& drafts_of(std::string_view model_type);

LayerKinds draft_kinds(const Keys& keys, const Drafts& drafts, int64_t first);

}  // namespace moe_router::model
