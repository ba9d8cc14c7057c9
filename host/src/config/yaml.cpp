#include "config/yaml.hpp"

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>

#include "text/text.hpp"

namespace moe_router::config {
namespace {

using Kind = YamlNode::Kind;

// Counts as it builds, so a document is refused as soon as it passes a limit.
class TreeBuilder final : public YAML::EventHandler {
 public:
  explicit TreeBuilder(const Origin& origin) : origin_(origin) {}

  YamlNode take_root() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // yaml-cpp takes a stray token for the start of one empty document after another.
    if (mark.pos == last_document_) fail(mark.line + 1, "not valid YAML: unexpected text");
    last_document_ = mark.pos;
    anchors_.clear();
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    close(make(is_left_empty(mark) ? Kind::kEmpty : Kind::kNull, mark), anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    YamlNode node = make(Kind::kScalar, mark, tag);
    last_column_ = mark.column;
    node.text = value;
    node.quoted = tag == "!" || tag.ends_with(":str");
    const auto is_stray = [&](unsigned char byte) {
      return byte == 0 || (!node.quoted && byte < ' ' && byte != '\t' && byte != '\n');
    };
    if (std::ranges::any_of(value, is_stray)) {
      fail(node.line, describe(node) + " holds a NUL or another control character");
    }
    close(std::move(node), anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) fail(mark.line + 1, "an alias refers to the node that holds it");
    count(found->second, open_.size(), mark.line + 1);
    YamlNode copy = found->second;
    copy.line = mark.line + 1;
    attach(std::move(copy));
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value style) override {
    open(make(Kind::kList, mark, tag), anchor, style);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value style) override {
    open(make(Kind::kMap, mark, tag), anchor, style);
  }
  void OnSequenceEnd() override { close_collection(); }
  void OnMapEnd() override { close_collection(); }

 private:
  struct Collection {
    YamlNode node;
    YAML::anchor_t anchor;
    bool is_block_map;
  };
  using KeyLines = std::map<std::string, int>;

  [[noreturn]] void fail(int line, std::string_view reason) const {
    refuse_at(origin_.at(line), reason);
  }

  // Where a key has no value, the mark is that of the next key or of the end, so it is not
  // indented.
  [[nodiscard]] bool is_left_empty(const YAML::Mark& mark) const {
    return !open_.empty() && open_.back().is_block_map && mark.column <= last_column_;
  }

  [[nodiscard]] YamlNode make(Kind kind, const YAML::Mark& mark,
                              const std::string& tag = "") const {
    YamlNode node;
    node.kind = kind;
    node.line = mark.line + 1;
    const bool own_tag = tag.size() > 1 && !tag.starts_with("tag:yaml.org,2002:");
    if (own_tag) fail(node.line, fmt::format("the tag {} has no meaning here", in_quotes(tag)));
    return node;
  }

  void check_depth(size_t depth, int line) const {
    if (depth > kMaxYamlDepth) {
      fail(line, fmt::format("nested too deeply: the limit is {} levels", kMaxYamlDepth));
    }
  }

  void count_one(const YamlNode& node, int line) {
    bytes_ += node.text.size() + node.key.size();
    if (++nodes_ > kMaxExpandedNodes || bytes_ > kMaxExpandedBytes) {
      fail(line,
           fmt::format("too large with its aliases expanded: the limit is {} nodes and {} KiB",
                       kMaxExpandedNodes, kMaxExpandedBytes / 1024));
    }
  }

  void count(const YamlNode& tree, size_t depth, int line) {
    check_depth(depth, line);
    count_one(tree, line);
    for (const YamlNode& child : tree.children) count(child, depth + 1, line);
  }

  void open(YamlNode node, YAML::anchor_t anchor, YAML::EmitterStyle::value style) {
    check_depth(open_.size() + 1, node.line);
    const bool block_map = node.kind == Kind::kMap && style == YAML::EmitterStyle::Block;
    open_.push_back({std::move(node), anchor, block_map});
  }

  void close_collection() {
    Collection done = std::move(open_.back());
    open_.pop_back();
    if (done.node.kind == Kind::kMap) done.node.children = entries(std::move(done.node.children));
    close(std::move(done.node), done.anchor);
  }

  void close(YamlNode node, YAML::anchor_t anchor) {
    count_one(node, node.line);
    if (anchor != YAML::NullAnchor) {
      node.anchored = true;
      count(node, 0, node.line);
      anchors_[anchor] = node;
    }
    attach(std::move(node));
  }

  void attach(YamlNode node) {
    if (!open_.empty()) {
      open_.back().node.children.push_back(std::move(node));
    } else if (root_.absent()) {
      root_ = std::move(node);
    } else if (!node.absent()) {
      fail(node.line, "found a second YAML document or a line indented too little, wanted one map");
    }
  }

  // Turns alternating keys and values into values that know their keys.
  [[nodiscard]] std::vector<YamlNode> entries(std::vector<YamlNode> parts) const {
    std::vector<YamlNode> own;
    std::vector<YamlNode> merged;
    KeyLines lines;
    for (size_t i = 0; i + 1 < parts.size(); i += 2) {
      const YamlNode& key = parts[i];
      if (key.kind != Kind::kScalar)
        fail(key.line, "a key is " + describe(key) + ", wanted a name");
      const auto [first, is_new] = lines.emplace(key.text, key.line);
      if (!is_new) {
        fail(key.line, fmt::format("the key {} is repeated; it is first set on line {}",
                                   in_quotes(key.text), first->second));
      }
      YamlNode& value = parts[i + 1];
      value.key = key.text;
      value.line = key.line;
      (key.text == "<<" && !key.quoted ? merged : own).push_back(std::move(value));
    }
    for (YamlNode& source : merged) merge(source, own, lines);
    return own;
  }

  // A map's own keys win over merged ones, and an earlier source wins over a later one.
  void merge(YamlNode& source, std::vector<YamlNode>& own, KeyLines& lines) const {
    if (source.kind != Kind::kMap && source.kind != Kind::kList) {
      fail(source.line, "<< is " + describe(source) + ", wanted a map or a list of maps");
    }
    for (YamlNode& child : source.children) {
      if (source.kind == Kind::kList) {
        merge(child, own, lines);
      } else if (lines.emplace(child.key, child.line).second) {
        own.push_back(std::move(child));
      }
    }
  }

  const Origin& origin_;
  YamlNode root_;
  std::vector<Collection> open_;
  std::map<YAML::anchor_t, YamlNode> anchors_;
  size_t nodes_ = 0;
  size_t bytes_ = 0;
  int last_document_ = -1;
  int last_column_ = 0;  // of the last scalar, such as a key
};

// yaml-cpp reads a tab-indented key as one of the outer map, or blames another line.
void refuse_tab_indents(std::string_view bytes, const Origin& origin) {
  int line = 1;
  bool in_indent = true;
  bool has_tab = false;
  bool is_first = true;
  for (const unsigned char byte : bytes) {
    if (byte == 0 || byte > '~' || byte == ' ' || byte == '\r') continue;  // as in UTF-16, or a BOM
    if (byte == '\n') {
      ++line;
      in_indent = true;
      has_tab = false;
    } else if (byte == '\t') {
      has_tab = true;
    } else if (std::exchange(is_first, false) && byte == '{') {
      return;  // between braces indentation means nothing, and editors indent JSON with tabs
    } else if (std::exchange(in_indent, false) && has_tab && byte != '#') {
      refuse_at(origin.at(line), "the line is indented with a tab; YAML wants spaces");
    }
  }
}

std::string in_plain_words(const std::string& message) {
  if (message == YAML::ErrorMsg::MAP_VALUE) {
    return "a ':' out of place; check the indentation, and that a plain space follows the ':' on "
           "the line above";
  }
  if (message == YAML::ErrorMsg::UNKNOWN_TOKEN) {
    return "a character that can't start a value, such as @ or the ` of a Markdown fence";
  }
  return message.substr(0, 200);
}

}  // namespace

std::string Origin::at(int line) const {
  return has_lines ? fmt::format("{}:{}", name, line) : name;
}

YamlNode parse_yaml(std::string_view bytes, const Origin& origin) {
  std::string yaml(bytes);
  // yaml-cpp 0.7 would carry a comment on past a lone CR. In UTF-16 that byte can be half a letter.
  const size_t narrow = yaml.find('\0') == std::string::npos ? yaml.size() : 0;
  for (size_t at = 0; at < narrow; ++at) {
    if (yaml[at] == '\r' && yaml[at + 1] != '\n') yaml[at] = '\n';
  }
  refuse_tab_indents(yaml, origin);
  TreeBuilder builder(origin);
  std::istringstream stream(yaml);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& failure) {
    refuse_at(origin.at(std::max(failure.mark.line, 0) + 1),
              "not valid YAML: " + in_plain_words(failure.msg));
  }
  return builder.take_root();
}

std::string describe(const YamlNode& node) {
  switch (node.kind) {
    case Kind::kEmpty: return "empty";
    case Kind::kNull: return "null";
    case Kind::kScalar: return in_quotes(node.text);
    case Kind::kList: return "a list";
    default: return "a map";
  }
}

}  // namespace moe_router::config
