// What a Hugging Face config.json or Mistral's params.json says about a model's routers:
// docs/models.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/json.hpp"

namespace moe_router {

struct Model {
  // The file or name that messages should cite.
  std::string origin{};
  // Keys of the `routing:` block and their values as YAML scalars, not yet checked against limits.
  std::vector<std::pair<std::string, std::string>> routing;
  float gate_scale = 1;
  // The family, its sizes, its layers, and the chosen layer's tensor names.
  Json description;
};

// Both describe `layer`, or without one the layers that pick experts from their scores.
// A dense model or layer, an unknown family and a rule that we can't express throw Error.
Model read_model(const std::filesystem::path& file_or_folder, std::optional<int64_t> layer);
Model parse_model(std::string_view json, const std::string& origin, std::optional<int64_t> layer);

}  // namespace moe_router
