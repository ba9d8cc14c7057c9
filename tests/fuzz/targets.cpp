#include "targets.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "checkpoint/safetensors.hpp"
#include "moe_router/router.hpp"
#include "text/text.hpp"

namespace moe_router::test {
namespace {

void require(bool holds, std::string_view rule, std::string_view text) {
  if (!holds) throw std::logic_error(std::string(rule).append(": ").append(printable(text)));
}

// A reader may refuse its input, in words that are safe to print, and may do nothing else.
template <class Read>
bool accepts(Read read) {
  try {
    read();
    return true;
  } catch (const Error& failure) {
    const std::string_view message = failure.what();
    require(failure.status() == MOER_INVALID_ARGUMENT || failure.status() == MOER_UNSUPPORTED,
            "not a refusal", message);
    require(printable(message) == message, "a raw control character", message);
    return false;
  }
}

void check_reads_back(const std::string& description) {
  const nlohmann::json first = nlohmann::json::parse(description).at("config");
  const std::string text = first.dump();
  const nlohmann::json second = nlohmann::json::parse(Config().parse(text).describe()).at("config");
  require(first == second, "the description does not read back", text);
}

}  // namespace

void fuzz_yaml(std::string_view bytes) {
  std::string description;
  // The fuzzer must not make up files to read, so `model` is taken back.
  if (accepts([&] { description = Config().parse(bytes).set("model", "null").describe(); })) {
    check_reads_back(description);
  }
}

void fuzz_model(std::string_view bytes) {
  for (const char* layer : {"null", "0", "3"}) {
    std::string description;
    if (!accepts(
            [&] { description = Config().parse_model(bytes).set("layer", layer).describe(); })) {
      continue;
    }
    check_reads_back(description);
    require(description.starts_with(R"({"config":{"backend":"auto","plugin_dirs":[],)"
                                    R"("backend_options":{},"routing")"),
            "a model set more than the routing", description);
  }
}

void fuzz_safetensors(std::string_view bytes) {
  static const int descriptor = memfd_create("input", 0);
  require(ftruncate(descriptor, 0) == 0 &&
              pwrite(descriptor, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "cannot store the input", "");
  accepts([&] {
    const checkpoint::SafetensorsFile file("/proc/self/fd/" + std::to_string(descriptor));
    size_t total = 0;
    for (const auto& entry : file.entries()) {
      accepts([&] { total += file.read(entry.first).bytes.size(); });
    }
    require(total < bytes.size(), "more was read than the file holds", "");
  });
}

}  // namespace moe_router::test
