// YAML as a plain tree, with aliases and merge keys expanded and every size bounded.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moe_router::config {

// A real config is under 1 KiB, 3 levels deep, and has some 50 nodes.
constexpr size_t kMaxYamlBytes = size_t{256} * 1024;
constexpr size_t kMaxYamlDepth = 32;
constexpr size_t kMaxExpandedNodes = 100'000;
constexpr size_t kMaxExpandedBytes = 4 * kMaxYamlBytes;

struct YamlNode {
  enum class Kind { kEmpty, kNull, kScalar, kList, kMap };

  Kind kind = Kind::kEmpty;  // nothing follows the key, whereas kNull is `null` or `~`
  std::string text;
  bool quoted = false;
  bool anchored = false;
  std::string key;  // in a map
  int line = 0;     // of the key, in a map
  std::vector<YamlNode> children;

  [[nodiscard]] bool absent() const { return kind == Kind::kEmpty || kind == Kind::kNull; }
};

// Names a text in messages.
struct Origin {
  std::string name;
  bool has_lines = true;

  [[nodiscard]] std::string at(int line) const;
};

// Parses the one document in UTF-8, UTF-16 or UTF-32. A map's keys are scalars, and none is
// repeated.
YamlNode parse_yaml(std::string_view bytes, const Origin& origin);

// What a message says was found: the scalar in quotes, or "a list".
std::string describe(const YamlNode& node);

}  // namespace moe_router::config
