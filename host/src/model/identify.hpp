// From a whole config to its text model's keys and family.
#pragma once

#include "model/families.hpp"

namespace moe_router::model {

// transformers goes by `model_type`, and the engines by `architectures`.
enum class GoBy { kModelType, kArchitectures };

struct Identified {
  Keys keys;
  const Family* family;
  // The last `architectures` entry that took the place of a `model_type`, and that type.
  std::string_view architecture{};
  std::string_view overruled{};
  // The wrappers around `keys`, and a text config inside it. Others may take settings from these.
  std::vector<Keys> passed_over{};
};

// Where the preferred key is missing or unknown, the other counts. A dense model, an unknown
// family and a refused one throw Error.
Identified identify(const Keys& config, GoBy preferred);

}  // namespace moe_router::model
