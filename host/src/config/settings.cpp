#include "config/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "config/scalars.hpp"
#include "config/unknown_key.hpp"
#include "config/uses.hpp"

namespace moe_router::config {
namespace {

namespace fs = std::filesystem;
using Kind = YamlNode::Kind;

constexpr size_t kMaxNameSize = 128;
constexpr int kMaxThreads = 4096;
constexpr int kMaxLayer = 1'000'000;

// A node with the name and the place that messages give it.
struct Entry {
  const YamlNode& node;
  const Source& source;
  std::string_view name;

  [[nodiscard]] std::string where() const { return source.origin.at(node.line); }
  [[nodiscard]] bool is_null() const { return node.kind == Kind::kNull; }

  [[noreturn]] void wanted(std::string_view what) const {
    refuse_at(where(), fmt::format("{} is {}, wanted {}", name, describe(node), what));
  }

  [[nodiscard]] std::string text(std::string_view what) const {
    if (node.kind != Kind::kScalar || trimmed(node.text).empty()) wanted(what);
    return node.text;
  }

  [[nodiscard]] int integer(int least, int most) const {
    const std::optional<int32_t> value = parse_integer(trimmed(node.text));
    if (value && *value >= least && *value <= most) return *value;
    wanted(fmt::format("a whole number from {} to {}{}", least, most, number_hint(node.text)));
  }

  [[nodiscard]] fs::path path() const {
    std::string given = text("a path");
    const char* home = std::getenv("HOME");
    if (given.starts_with("~/") && home != nullptr) given.replace(0, 1, home);
    fs::path whole;
    // Not lexically_normal: ".." after a symbolic link is not the folder that holds the link.
    for (const fs::path& part : fs::absolute(source.folder / given)) {
      if (part != "." && !part.empty()) whole /= part;
    }
    return whole;
  }

  [[nodiscard]] fs::path code_path() const {
    if (source.may_load_code) return path();
    refuse_at(where(),
              fmt::format("{} names code to load, which only a file whose name ends in .yaml "
                          "or .yml may do",
                          name));
  }

  // A list's items. One scalar is a list of one.
  [[nodiscard]] std::vector<Entry> items() const {
    if (node.kind == Kind::kMap) wanted("a list");
    if (node.kind == Kind::kScalar) return {*this};
    return children();
  }

  [[nodiscard]] std::vector<Entry> members() const {
    if (node.kind != Kind::kMap && !node.absent()) wanted("lines of `key: value`");
    return children();
  }

  [[nodiscard]] std::vector<Entry> children() const {
    std::vector<Entry> all;
    all.reserve(node.children.size());
    for (const YamlNode& child : node.children) {
      all.push_back({child, source, node.kind == Kind::kMap ? child.key : name});
    }
    return all;
  }
};

bool is_name(std::string_view text) {
  return !text.empty() && text.size() <= kMaxNameSize &&
         lower_case(text).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-.") ==
             std::string::npos;
}

void read_device(moer_config& config, const Entry& entry) {
  constexpr std::string_view kWanted = "a device such as cpu, cuda, cuda:1 or xpu";
  const std::string device = entry.is_null() ? "cpu" : lower_case(entry.text(kWanted));
  const size_t colon = device.find(':');
  config.plain.device = device.substr(0, colon);
  config.plain.device_stated = !entry.is_null();
  config.plain.device_index = -1;
  if (!is_name(config.plain.device) || device.find('.') != std::string::npos) entry.wanted(kWanted);
  if (colon == std::string::npos) return;
  config.plain.device_index = parse_integer(device.substr(colon + 1)).value_or(-1);
  if (config.plain.device_index < 0) entry.wanted(kWanted);
}

void read_backend(moer_config& config, const Entry& entry) {
  constexpr std::string_view kWanted = "auto, a name, a path, or a list of names and paths";
  const std::vector<Entry> items = entry.items();
  if (items.empty() && !entry.is_null()) refuse_at(entry.where(), "backend names none; write auto");
  config.plain.backends.clear();
  for (const Entry& item : items) {
    const std::string text = item.text(kWanted);
    if (lower_case(text) == "auto") {
      if (items.size() > 1) refuse_at(item.where(), "backend lists auto, which must stand alone");
    } else if (text.find('/') != std::string::npos || text.ends_with(".so")) {
      config.plain.backends.push_back(item.code_path());
    } else {
      if (!is_name(text)) item.wanted(kWanted);
      config.plain.backends.push_back(text);
    }
  }
}

void read_plugin_dirs(moer_config& config, const Entry& entry) {
  config.plain.plugin_dirs.clear();
  for (const Entry& item : entry.items()) config.plain.plugin_dirs.push_back(item.code_path());
}

void read_threads(moer_config& config, const Entry& entry) {
  config.plain.threads.reset();
  if (!entry.is_null()) config.plain.threads = entry.integer(1, kMaxThreads);
}

void read_backend_options(moer_config& config, const Entry& entry) {
  if (entry.is_null()) config.plain.backend_options.clear();
  for (const Entry& option : entry.members()) {
    const YamlNode& node = option.node;
    if (option.is_null()) {
      config.plain.backend_options.erase(node.key);
      continue;
    }
    if (!is_name(node.key)) refuse_at(option.where(), in_quotes(node.key) + " is no option's name");
    if (node.kind != Kind::kScalar) option.wanted("one word, number or boolean");
    const std::optional<bool> flag = node.quoted ? std::nullopt : parse_boolean(node.text);
    config.plain.backend_options[node.key] = flag ? fmt::format("{}", *flag) : node.text;
  }
}

void read_uses(moer_config& config, const Entry& entry) {
  if (entry.node.kind == Kind::kEmpty) entry.wanted("a list of tensors, or [] for none");
  moer_uses uses = 0;
  for (const Entry& item : entry.items()) uses |= parse_use(item.text("a name"), item.where());
  config.plain.uses = entry.is_null() ? std::nullopt : std::optional(uses);
}

template <auto kMember>
void read_flag(moer_config& config, const Entry& entry) {
  config.plain.*kMember = {};
  if (entry.is_null()) return;
  const std::string_view text = trimmed(entry.node.text);
  const std::optional<bool> flag = parse_boolean(text);
  if (!flag && text != "0" && text != "1") entry.wanted("true or false");
  config.plain.*kMember = flag.value_or(text == "1");
}

void read_gate_scale(moer_config& config, const Entry& entry) {
  config.plain.gate_scale = parse_float(trimmed(entry.node.text));
  if (config.plain.gate_scale || entry.is_null()) return;
  entry.wanted(fmt::format("a finite number{}", number_hint(entry.node.text)));
}

void read_model_path(moer_config& config, const Entry& entry) {
  config.model.reset();
  if (!entry.is_null()) set_model(config, entry.path(), entry.where() + ": model");
}

void read_layer(moer_config& config, const Entry& entry) {
  config.layer.reset();
  if (!entry.is_null()) config.layer = entry.integer(0, kMaxLayer);
  config.layer_where = entry.where();
}

void read_routing(moer_config& config, const Entry& entry) {
  if (entry.is_null()) config.routing.clear();
  for (const Entry& member : entry.members()) state(config.routing, member.node, member.where());
}

Json write_device(const ResolvedConfig& config) {
  if (!config.device_stated) return nullptr;
  if (config.device_index < 0) return config.device;
  return fmt::format("{}:{}", config.device, config.device_index);
}

Json write_backend(const ResolvedConfig& config) {
  return config.backends.empty() ? Json("auto") : Json(config.backends);
}

template <auto kMember>
Json write(const ResolvedConfig& config) {
  return config.*kMember;
}

template <auto kMember>
Json write_if_set(const ResolvedConfig& config) {
  return config.*kMember ? Json(*(config.*kMember)) : Json();
}

Json write_uses(const ResolvedConfig& config) {
  return config.uses ? Json(kit::names_of_uses(*config.uses)) : Json();
}

Json write_routing(const ResolvedConfig& config) {
  return config.routing.num_experts == 0 ? Json() : routing_json(config.routing);
}

Json folded_into_routing(const ResolvedConfig& /*config*/) { return nullptr; }

struct Key {
  std::string_view name;
  void (*read)(moer_config&, const Entry&);
  Json (*write)(const ResolvedConfig&);  // null leaves the key out
};

constexpr std::array kKeys{
    Key{"device", read_device, write_device},
    Key{"backend", read_backend, write_backend},
    Key{"plugin_dirs", read_plugin_dirs, write<&ResolvedConfig::plugin_dirs>},
    Key{"threads", read_threads, write_if_set<&ResolvedConfig::threads>},
    Key{"backend_options", read_backend_options, write<&ResolvedConfig::backend_options>},
    Key{"uses", read_uses, write_uses},
    Key{"exact_gate", read_flag<&ResolvedConfig::exact_gate>,
        write_if_set<&ResolvedConfig::exact_gate>},
    Key{"always_route", read_flag<&ResolvedConfig::always_route>,
        write_if_set<&ResolvedConfig::always_route>},
    Key{"replace_experts", read_flag<&ResolvedConfig::replace_experts>,
        write_if_set<&ResolvedConfig::replace_experts>},
    Key{"model", read_model_path, folded_into_routing},
    Key{"layer", read_layer, folded_into_routing},
    Key{"routing", read_routing, write_routing},
    Key{"gate_scale", read_gate_scale, write_if_set<&ResolvedConfig::gate_scale>},
};

YamlNode map_of(std::string_view key, YamlNode value) {
  YamlNode map;
  map.kind = Kind::kMap;
  value.key = key;
  map.children.push_back(std::move(value));
  return map;
}

}  // namespace

std::vector<std::string_view> top_level_keys() { return names_in(kKeys, &Key::name); }

void apply(moer_config& config, const YamlNode& document, const Source& source) {
  for (const Entry& entry : Entry{document, source, "the config"}.members()) {
    const auto* key = std::ranges::find(kKeys, entry.name, &Key::name);
    if (key != kKeys.end()) {
      key->read(config, entry);
    } else if (!entry.name.starts_with("x-")) {
      refuse_unknown_key(entry.node, top_level_keys(), entry.where());
    }
  }
}

void apply_one(moer_config& config, std::string_view key, std::string_view value) {
  const Source source{{"setting " + in_quotes(fmt::format("{}={}", key, value)), false}, {}};
  check_size(key.size() + value.size(), kMaxYamlBytes, source.origin.name);
  YamlNode node = parse_yaml(value, source.origin);
  const size_t dot = key.find('.');
  if (dot != std::string_view::npos) node = map_of(key.substr(dot + 1), std::move(node));
  apply(config, map_of(key.substr(0, dot), std::move(node)), source);
}

void set_model(moer_config& config, const fs::path& path, const std::string& where) {
  std::error_code failure;
  if (!fs::exists(fs::status(path, failure))) {
    refuse_at(where, fmt::format("cannot read {}: {}", path.string(), failure.message()));
  }
  config.model = ModelSource{fs::absolute(path), std::nullopt};
}

Json config_json(const ResolvedConfig& config) {
  Json json = Json::object();
  for (const Key& key : kKeys) {
    if (Json value = key.write(config); !value.is_null()) json[key.name] = std::move(value);
  }
  return json;
}

}  // namespace moe_router::config
