#include "command.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "moe_router/kit/dtypes.hpp"
#include "text/text.hpp"

namespace moe_router::cli {

void add_with(Options& options, const std::string& other, const Options& more) {
  for (const Option& option : more) options.emplace_back(option).goes_with = other;
}

Option flag(std::string name, std::string help, bool& target) {
  return {std::move(name), "", std::move(help), [&target](const std::string&) { target = true; }};
}

Option text(std::string name, std::string value_name, std::string help, std::string& target) {
  return {std::move(name), std::move(value_name), std::move(help),
          [&target](const std::string& value) { target = value; }};
}

Option integer(const std::string& name, std::string value_name, std::string help, int64_t& target,
               int64_t least, int64_t most) {
  return {name, std::move(value_name), std::move(help), [=, &target](const std::string& value) {
            target = to_integer(name, value, least, most);
          }};
}

Option type_option(const std::string& name, std::string help, moer_dtype& target,
                   const std::vector<moer_dtype>& choices) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const moer_dtype choice : choices) names.emplace_back(kit::dtype_row(choice).name);
  return {name, "TYPE", std::move(help), [=, &target](const std::string& value) {
            target = choices[index_of_choice(name, value, names)];
          }};
}

Option list(std::string name, std::string value_name, std::string help,
            std::function<void(const std::string&)> take_item) {
  auto take = [take_item = std::move(take_item)](std::string_view items) {
    for (const std::string_view item : split(items, ',')) take_item(std::string(trimmed(item)));
  };
  return {std::move(name), std::move(value_name), std::move(help), std::move(take), true};
}

int64_t to_integer(const std::string& name, const std::string& value, int64_t least, int64_t most) {
  const auto number = number_of<int64_t>(value);
  if (number && *number >= least && *number <= most) return *number;
  throw WrongCall(fmt::format("{} is {}, wanted a whole number from {} to {}", name,
                              in_quotes(value), least, most));
}

size_t index_of_choice(const std::string& name, const std::string& value,
                       const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, value);
  if (found != choices.end()) return found - choices.begin();
  throw WrongCall(
      fmt::format("{} is {}, wanted one of {}", name, in_quotes(value), joined(choices)));
}

void note(std::string_view text) { fmt::print(stderr, "moe-router: note: {}\n", printable(text)); }

}  // namespace moe_router::cli
