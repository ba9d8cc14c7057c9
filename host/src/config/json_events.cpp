#include "config/json_events.hpp"

#include <yaml-cpp/mark.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

namespace moe_router::config {
namespace {

using nlohmann::json;

class Translator final : public json::json_sax_t {
 public:
  Translator(const std::string& text, YAML::EventHandler& handler)
      : text_(text), stream_(text), handler_(handler) {}

  void run() { json::sax_parse(stream_, this); }

  bool null() override {
    constexpr int kNullSize = 4;
    YAML::Mark start = mark();
    start.pos -= kNullSize - 1;
    handler_.OnNull(start, YAML::NullAnchor);
    return true;
  }
  bool boolean(bool value) override { return scalar(kPlain, value ? "true" : "false"); }
  // nlohmann calls this for numbers with a minus sign, so 0 was -0.
  bool number_integer(int64_t value) override {
    return scalar(kPlain, value == 0 ? "-0" : std::to_string(value));
  }
  bool number_unsigned(uint64_t value) override { return scalar(kPlain, std::to_string(value)); }
  // Its text has the locale's decimal point.
  bool number_float(double /*value*/, const std::string& text) override {
    const size_t end = text_.find_last_of("0123456789", mark().pos) + 1;
    return scalar(kPlain, text_.substr(end - text.size(), text.size()));
  }
  bool string(std::string& text) override { return scalar(kQuoted, text); }
  bool key(std::string& text) override { return scalar(kQuoted, text); }
  bool start_object(size_t /*size*/) override {
    handler_.OnMapStart(mark(), kPlain, YAML::NullAnchor, YAML::EmitterStyle::Flow);
    return true;
  }
  bool start_array(size_t /*size*/) override {
    handler_.OnSequenceStart(mark(), kPlain, YAML::NullAnchor, YAML::EmitterStyle::Flow);
    return true;
  }
  bool end_object() override {
    handler_.OnMapEnd();
    return true;
  }
  bool end_array() override {
    handler_.OnSequenceEnd();
    return true;
  }
  bool binary(json::binary_t& /*value*/) override { return false; }
  bool parse_error(size_t, const std::string&, const json::exception&) override { return false; }

 private:
  // YAML's tags for a scalar without and with quotes.
  static constexpr const char* kPlain = "?";
  static constexpr const char* kQuoted = "!";

  bool scalar(const char* tag, const std::string& text) {
    handler_.OnScalar(mark(), tag, YAML::NullAnchor, text);
    return true;
  }

  // The last byte that the parser has read.
  const YAML::Mark& mark() {
    const auto last =
        static_cast<int>(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in)) - 1;
    mark_.line += static_cast<int>(std::count(&text_[mark_.pos], &text_[last], '\n'));
    mark_.pos = last;
    return mark_;
  }

  const std::string& text_;
  std::istringstream stream_;
  YAML::EventHandler& handler_;
  YAML::Mark mark_;
};

}  // namespace

bool send_json_events(const std::string& text, YAML::EventHandler& handler) {
  if (!json::accept(text)) return false;
  Translator(text, handler).run();
  return true;
}

}  // namespace moe_router::config
