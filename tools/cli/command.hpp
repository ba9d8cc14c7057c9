// A subcommand and its options, as data. Only main.cpp knows the parser.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "moe_router/types.h"

namespace moe_router::cli {

// The command line itself is wrong. Any other exception is a refusal.
class WrongCall : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Option {
  std::string name;        // "--output", or "INPUT" for a positional argument
  std::string value_name;  // empty for a flag
  std::string help;
  std::function<void(const std::string&)> take;
  bool repeats = false;
  bool required = false;
  std::string goes_with = {};  // an option without which this one is a wrong call
};
using Options = std::vector<Option>;

// Adds `more`, each of which goes with `other`.
void add_with(Options& options, const std::string& other, const Options& more);

Option flag(std::string name, std::string help, bool& target);
Option text(std::string name, std::string value_name, std::string help, std::string& target);
Option integer(const std::string& name, std::string value_name, std::string help, int64_t& target,
               int64_t least, int64_t most);
Option type_option(const std::string& name, std::string help, moer_dtype& target,
                   const std::vector<moer_dtype>& choices);
// Takes a comma-separated list, item by item, and may be given again.
Option list(std::string name, std::string value_name, std::string help,
            std::function<void(const std::string&)> take_item);

// For an Option's `take`: these throw a WrongCall that names the option.
int64_t to_integer(const std::string& name, const std::string& value, int64_t least, int64_t most);
size_t index_of_choice(const std::string& name, const std::string& value,
                       const std::vector<std::string>& choices);

// Points `target` at the entry of `table` that has the given name.
template <class Entry, size_t kSize>
Option choice(const std::string& name, std::string value_name, std::string help,
              const std::array<Entry, kSize>& table, const Entry*& target) {
  return {name, std::move(value_name), std::move(help),
          [name, &table, &target](const std::string& value) {
            std::vector<std::string> names(kSize);
            std::ranges::transform(table, names.begin(), &Entry::name);
            target = &table[index_of_choice(name, value, names)];
          }};
}

// Tells the user, on standard error.
void note(std::string_view text);

class Command {
 public:
  virtual ~Command() = default;
  // They write into this object.
  virtual Options options() = 0;
  virtual void run() = 0;
};

// main.cpp has the table that names them.
std::unique_ptr<Command> route_command();
std::unique_ptr<Command> load_command();
std::unique_ptr<Command> info_command();
std::unique_ptr<Command> backends_command();
std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> conformance_command();
std::unique_ptr<Command> paths_command();

}  // namespace moe_router::cli
