// Configs as people save them, and configs past the limits.
#include <cmath>
#include <nlohmann/json.hpp>

#include "config/samples.hpp"

namespace moe_router::test {
namespace {

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string edited(const std::string& from, const std::string& to) {
  REQUIRE(std::string_view(kRouting).find(from) != std::string::npos);
  return replaced(kRouting, from, to);
}

std::string utf16(std::u16string_view start, const std::string& ascii, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : std::u16string(start) + std::u16string(ascii.begin(), ascii.end())) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

std::string utf32_little_endian(const std::string& ascii) {
  std::string bytes;
  for (const char byte : ascii) bytes += std::string{byte, 0, 0, 0};
  return bytes;
}

TEST_CASE("the ways to save a config give the same settings") {
  const std::string plain = kRouting;
  const std::vector<std::string> forms{
      "\xEF\xBB\xBF" + plain,
      edited("\n", "\r\n"),
      edited("\n", "\r"),
      edited("top_k: 8\n", "top_k: 8 # note\r"),
      utf16(u"\uFEFF", edited("\n", "\r\n"), false),
      utf16(u"\uFEFF", plain, true),
      utf16(u"", plain, false),
      utf16(u"", plain, true),
      utf32_little_endian(plain),
      std::string("\xFF\xFE\0\0", 4) + utf32_little_endian(plain),
      "# caf\xE9, in Windows-1252\n" + plain,
      "%YAML 1.2\n---\n" + plain + "...\n",
      "---\n" + plain + "---\n",
      edited(": ", ":\t"),
      edited("\n", " \t\n\n"),
      edited("\n", "  # note\n"),
      edited("256", "\"256\""),
      edited("256", "256.0"),
      edited("256", "+256"),
      edited("256", "!!int 256"),
      edited("true", "True"),
      edited("true", "yes"),
      edited("true", "'TRUE'"),
      edited("true", "on"),
      edited("sigmoid", "Sigmoid"),
      plain + "  renormalize_epsilon: 1e-20\n  routed_scaling_factor: 1.\n  group_score: ~",
      plain + "  renormalize_epsilon: '1.0E-20'\nbackend_options:\nplugin_dirs:\n",
      "x-picks: &k 8\n" + edited("top_k: 8", "top_k: *k"),
      "x-base: &base {top_k: 2, num_experts: 256}\n" + edited("num_experts: 256", "<<: *base"),
      "x-a: &a {top_k: 8}\nx-b: &b {top_k: 2}\n" + edited("top_k: 8", "<<: [*a, *b]"),
      "{\n\trouting: {num_experts: 256, top_k: 8, scoring_func: sigmoid, renormalize: true},\n}",
      // NOLINTNEXTLINE(bugprone-suspicious-missing-comma): one text on two lines
      "{\n\t\"routing\":{\"num_experts\":256,\"top_k\":8,\n\t\t\"scoring_func\":\"sigmoid\","
      "\"renormalize\":true}}",
  };
  TempDir folder;
  for (const std::string& form : forms) {
    CAPTURE(form);
    CHECK(same_bits(Config(folder.write("router.yaml", form)).routing(), routing_of(plain)));
  }
}

TEST_CASE("characters past ASCII survive UTF-16 and a description") {
  check_holds(Config().parse(utf16(u"\uFEFFplugin_dirs: /é😀", "", false)).describe(), "/é😀");
  const std::string described = Config().parse("plugin_dirs: /é😀").describe();
  check_holds(Config().parse(described.substr(10, described.rfind(",\"model") - 10)).describe(),
              "/é😀");
  // Each of these holds the byte of a line end.
  check_holds(
      Config().parse(utf16(u"\uFEFFplugin_dirs: /上不\nthreads: null", "", false)).describe(),
      "/上不");
}

TEST_CASE("null unsets a key and no value is an error, in each encoding and place") {
  const auto forms = [](const std::string& text) {
    return std::vector{text, "\xEF\xBB\xBF" + text, replaced(text, "\n", "\r\n"),
                       utf16(u"\uFEFF", text, false)};
  };
  for (const std::string after : {"", "\n", " # note\n  top_k: 4", "\nthreads: 1", "\n...\n"}) {
    for (const std::string& text : forms("routing:\n  padding_id:" + after)) {
      check_refused({{text, ":2: padding_id is empty"}});
    }
    for (const char* null : {" null", " ~", "\n    NULL"}) {
      for (const std::string& text : forms("routing:\n  padding_id:" + (null + after))) {
        CHECK(Config()
                  .parse(kRouting)
                  .set("routing.padding_id", "0")
                  .parse(text)
                  .routing()
                  .padding_id == -1);
      }
    }
  }
  check_refused({{"routing: &anchor\n  top_k: 8\n  padding_id:\n  renormalize: true",
                  "padding_id is empty"}});
  CHECK_NOTHROW(Config().parse("routing: &anchor\n  padding_id: ~"));
}

TEST_CASE("JSON keeps its lines, its nulls and the spelling of its numbers") {
  check_refused({
      {"{\"routing\": {\n\"top_k\": 8,\n\"top_k\": 2\n}}",
       "router.yaml:3: the key 'top_k' is repeated"},
      {"{\"routing\": {\n\n\"top_k\": 2.50\n}}", "router.yaml:3: top_k is '2.50'"},
  });
  Config config;
  config.parse(kRouting).parse(R"({"threads": 2, "routing": {"shared_expert_weight": -0}})");
  CHECK(std::signbit(config.routing().shared_expert_weight));
  CHECK(config.parse(R"({"threads": null})").describe().find("threads") == std::string::npos);
  CHECK(config.set("routing.shared_expert_weight", "7.038531e-26").routing().shared_expert_weight ==
        7.038531e-26F);
}

TEST_CASE("a config saved for a release gives the settings that it gave then") {
  for (const char* release : {"0.1.0", "0.2.0"}) {
    const auto samples = source_dir() / "tests/config/released" / release;
    const auto then = nlohmann::json::parse(read_file(samples / "described.json"));
    const auto now = nlohmann::json::parse(Config(samples / "router.yaml").describe()).flatten();
    const auto wanted = then.flatten();
    for (const auto& item : wanted.items())
      CHECK_MESSAGE(now.at(item.key()) == item.value(), item.key());
  }
}

TEST_CASE("a form that is ambiguous or broken gets a message that names the cause") {
  const std::string plain = kRouting;
  check_refused({
      {"", "router.yaml: the config is empty"},
      {"# nothing yet\n\n", "the config is empty"},
      {edited("  top_k", "\ttop_k"), "router.yaml:3: the line is indented with a tab"},
      {utf16(u"\uFEFF", edited("  top_k", " \ttop_k"), false),
       ":3: the line is indented with a tab"},
      {edited("top_k: 8", "top_k: 010"), "drop the leading zero"},
      {plain + "  routed_scaling_factor: 2,5", "write a decimal point"},
      {edited("  top_k", "  \u200Btop_k"), "'\\u200btop_k'; it holds an invisible character"},
      {edited("top_k: 8", "top_k:8"), ":4: not valid YAML: a ':' out of place"},
      {edited("top_k: 8", "top_k:\u00A08"), "a plain space follows"},
      {"```yaml\n" + plain + "```", "a Markdown fence"},
      {edited("top_k", "num_experts_per_tok"), "here that setting is routing.top_k"},
      {edited("num_experts", "n_routed_experts"), "here that setting is routing.num_experts"},
      {edited("renormalize", "norm_topk_prob"), "here that setting is routing.renormalize"},
      {plain + "  n_group: 8", "here that setting is routing.num_expert_group"},
      {"base: &base {top_k: 2}\n" + plain, "must start with x-"},
      {plain + "---\nthreads: 1", "router.yaml:7: found a second YAML document"},
      {plain + "model: !include other.yaml", "the tag '!include'"},
      {plain + "model: \"a\\0b\"", "NUL"},
      {R"({"model_type": "mixtral"})", "a Hugging Face config goes in a .json file"},
      {"- routing", "the config is a list"},
      {",", "not valid YAML"},
  });
}

TEST_CASE("control characters from a file come back escaped") {
  check_refused({
      {"threads: 1\n\x1b[2J: 1", "router.yaml:2: '\\x1b[2J' holds a NUL or another control"},
      {R"("\e[2J\n": 1)", R"('\x1b[2J\n')"},
      {"\xC2\x9B: 1", "'\\x9b'"},
      {"\x9B: 1", "'\\x9b'"},
      {"device: \"\\u202eupc\"", "'\\u202eupc'"},
  });
}

TEST_CASE("size, nesting and alias expansion have limits") {
  std::string bomb = "x-0: &a0 [a, a]\n";
  std::string chain = bomb;
  for (int i = 1; i < 60; ++i) {
    const std::string start = replaced("x-N: &aN [", "N", std::to_string(i));
    bomb += start + replaced("*aN, *aN]\n", "N", std::to_string(i - 1));
    chain += start + replaced("*aN]\n", "N", std::to_string(i - 1));
  }
  const std::string long_word = "x-a: &a " + std::string(200'000, 'a');
  check_refused({
      {bomb, "too large with its aliases expanded"},
      {long_word + "\nx-b: [*a, *a, *a, *a, *a, *a]", "too large with its aliases expanded"},
      {chain, "nested too deeply"},
      {"x-a: " + std::string(100'000, '['), "nested too deeply"},
      {"x-a: &a [*a]", "an alias refers to the node that holds it"},
      {std::string(256 * 1024 + 1, '#'), "the size limit is 256 KiB"},
  });
  check_holds(refusal_of([] { return Config("/dev/zero"); }), "too large");
  std::string largest = kRouting;
  largest.resize(size_t{256} * 1024, '#');
  CHECK(routing_of(largest).top_k == 8);
}

}  // namespace
}  // namespace moe_router::test
