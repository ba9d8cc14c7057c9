// What a config's `model_type` or `architectures` can stand for.
#pragma once

#include <string_view>

#include "model/families.hpp"

namespace moe_router::model {

// Another name for a text model's type, or a multimodal config around one.
struct Alias {
  std::string_view model_type;
  std::string_view text_type;
  bool takes_any_text = false;  // the text config's own model_type counts, if it has one
};

struct Refusal {
  std::string_view model_type;
  std::string_view reason;
};

// Each gives nullptr for a type that its table lacks.
const Family* find_family(std::string_view model_type);
const Alias* find_alias(std::string_view model_type);
const Refusal* find_refusal(std::string_view model_type);

// The model_type of a class such as Qwen3MoeForCausalLM, or "" if no table has it.
std::string_view type_of_architecture(std::string_view architecture);

}  // namespace moe_router::model
