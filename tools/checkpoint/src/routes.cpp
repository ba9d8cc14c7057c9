#include "checkpoint/routes.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/safetensors.hpp"
#include "text/text.hpp"

namespace moe_router::checkpoint {
namespace {

constexpr size_t kMaxRouters = 16384;
constexpr int64_t kBlockTokens = 4096;
constexpr const char* kMask = "attention_mask";

// Calls visit(Integer{}) with the tensor's type.
template <class Visit>
void with_integer_type(const SafetensorsFile& file, const std::string& name, const Visit& visit) {
  const TensorEntry& entry = file.entries().at(name);
  const auto is = [&](std::string_view dtype, auto zero) {
    if (entry.dtype != dtype) return false;
    if (byte_size(sizeof(zero), entry.shape) != entry.end - entry.begin) {
      refuse_at(file.name(), fmt::format("tensor {} does not have the size of {} {}",
                                         in_quotes(name), dtype, entry.shape));
    }
    visit(zero);
    return true;
  };
  if (is("I8", int8_t{}) || is("I16", int16_t{}) || is("I32", int32_t{}) || is("I64", int64_t{}) ||
      is("U8", uint8_t{}) || is("U16", uint16_t{}) || is("U32", uint32_t{}) ||
      is("U64", uint64_t{}) || (name == kMask && is("BOOL", uint8_t{}))) {
    return;
  }
  refuse_at(file.name(), fmt::format("tensor {} has type {}, wanted integers", in_quotes(name),
                                     in_quotes(entry.dtype)));
}

class RoutesFile {
 public:
  explicit RoutesFile(const std::filesystem::path& path) : file_(path) {
    if (metadata("format") != "moe_router.routes") {
      refuse_at(path, "holds no recorded routes, wanted a file from Routes.save");
    }
    if (!is_version_1() && metadata("version") != "2") {
      refuse_at(path, fmt::format("holds routes of version {}, and this release reads 1 and 2",
                                  in_quotes(metadata("version"))));
    }
    if (file_.metadata().contains("num_experts")) {
      sizes_ = nlohmann::json::parse(metadata("num_experts"), nullptr, false);
    }
    const auto is_size = [](const nlohmann::json& size) {
      return size.is_number_unsigned() && size >= 1 && size <= MOER_MAX_EXPERTS;
    };
    if (!sizes_.is_object() || !std::all_of(sizes_.begin(), sizes_.end(), is_size)) {
      refuse_at(path, fmt::format("num_experts is {}, wanted a JSON object of sizes from 1 to {}",
                                  in_quotes(metadata("num_experts")), MOER_MAX_EXPERTS));
    }
    if (!is_version_1() && file_.entries().contains(kMask)) read_mask();
  }

  [[nodiscard]] bool is_version_1() const { return metadata("version") == "1"; }

  [[nodiscard]] std::vector<std::string> tensors() const {
    std::vector<std::string> names;
    for (const auto& [name, entry] : file_.entries()) {
      if (is_version_1() || (name != kMask && name != "token_ids")) names.push_back(name);
    }
    return names;
  }

  [[nodiscard]] int64_t num_experts(const std::string& router) const {
    return sizes_.value(router, 0);
  }

  void count(const std::string& name, RouterLoad& load) const {
    const Shape& shape = file_.entries().at(name).shape;
    if (shape.size() < 2 || shape.back() < 1 || shape.back() > MOER_MAX_TOP_K) {
      refuse_at(file_.name(),
                fmt::format("{} has shape {}, wanted [batch, positions, k] with k from 1 to {}",
                            in_quotes(name), shape, MOER_MAX_TOP_K));
    }
    load.counts.resize(load.num_experts != 0 ? load.num_experts : MOER_MAX_EXPERTS);
    with_integer_type(file_, name, [&](auto zero) { count_as<decltype(zero)>(name, load); });
    while (!load.counts.empty() && load.counts.back() == 0) load.counts.pop_back();
    load.counts.shrink_to_fit();
  }

 private:
  [[nodiscard]] std::string metadata(const std::string& key) const {
    const auto found = file_.metadata().find(key);
    return found == file_.metadata().end() ? "" : found->second;
  }

  // Calls visit(first token, its elements) on each block of tokens that have `width` elements.
  template <class Element, class Visit>
  void for_each_block(const std::string& name, int64_t width, const Visit& visit) const {
    const TensorEntry& entry = file_.entries().at(name);
    const int64_t token_bytes = width * int64_t{sizeof(Element)};
    const int64_t tokens = static_cast<int64_t>(entry.end - entry.begin) / token_bytes;
    std::vector<Element> block;
    for (int64_t first = 0; first < tokens; first += kBlockTokens) {
      block.resize(std::min(kBlockTokens, tokens - first) * width);
      file_.read_part(entry, first * token_bytes, std::as_writable_bytes(std::span(block)));
      visit(first, std::span<const Element>(block));
    }
  }

  void read_mask() {
    mask_shape_ = file_.entries().at(kMask).shape;
    with_integer_type(file_, kMask, [&](auto zero) {
      for_each_block<decltype(zero)>(kMask, 1, [&](int64_t /*first*/, auto block) {
        for (const auto value : block) is_padding_.push_back(value == 0);
      });
    });
  }

  template <class Id>
  void count_as(const std::string& name, RouterLoad& load) const {
    const Shape& shape = file_.entries().at(name).shape;
    const int64_t k = shape.back();
    // An image tower's routers see other positions than the text's mask has.
    const bool masked = Shape(shape.begin(), shape.end() - 1) == mask_shape_;
    const uint64_t experts = load.counts.size();
    int64_t* const counts = load.counts.data();
    for_each_block<Id>(name, k, [&](int64_t token, std::span<const Id> block) {
      int64_t routed = 0;
      for (; !block.empty(); block = block.subspan(k), ++token) {
        if (masked && is_padding_[token]) continue;
        const std::span<const Id> ids = block.first(k);
        // A negative id is then larger than any expert's.
        uint64_t highest = 0;
        for (const Id id : ids) highest = std::max(highest, static_cast<uint64_t>(id));
        if (highest >= experts) {
          if (std::is_signed_v<Id> && std::ranges::count(ids, Id(-1)) == k) continue;
          refuse_ids(name, token, joined(ids), experts);
        }
        // No router picks an expert twice, so these zeros were never filled in.
        if (highest == 0 && k > 1) continue;
        for (const Id id : ids) ++counts[static_cast<std::make_unsigned_t<Id>>(id)];
        ++routed;
      }
      load.tokens += routed;
    });
  }

  [[noreturn]] void refuse_ids(const std::string& name, int64_t token, const std::string& ids,
                               uint64_t experts) const {
    refuse_at(file_.name(), fmt::format("{} holds [{}] for token {}, wanted ids from 0 to {}, or "
                                        "only -1",
                                        in_quotes(name), ids, token, experts - 1));
  }

  SafetensorsFile file_;
  nlohmann::json sizes_ = nlohmann::json::object();
  Shape mask_shape_;
  std::vector<bool> is_padding_;
};

}  // namespace

void Load::add(const std::filesystem::path& path) {
  const RoutesFile file(path);
  may_hold_padding = may_hold_padding || file.is_version_1();
  for (const std::string& tensor : file.tensors()) {
    // A router that runs again in the same pass has the further tensors name#1, name#2.
    const std::string name = tensor.substr(0, tensor.find('#'));
    RouterLoad& load = routers[name];
    if (routers.size() > kMaxRouters) {
      refuse_at(path, fmt::format("too many routers: the limit is {}", kMaxRouters));
    }
    if (const int64_t stated = file.num_experts(name); stated != 0) {
      const bool differs = load.num_experts != 0 && load.num_experts != stated;
      if (differs || std::ssize(load.counts) > stated) {
        refuse_at(path,
                  fmt::format("{} has {} experts here, and {} in an earlier file", in_quotes(name),
                              stated, std::max(load.num_experts, std::ssize(load.counts))));
      }
      load.num_experts = stated;
    }
    file.count(tensor, load);
  }
}

}  // namespace moe_router::checkpoint
