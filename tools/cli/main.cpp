#include <CLI/CLI.hpp>
#include <array>
#include <csignal>
#include <cstdio>

#include "command.hpp"
#include "moe_router/router.h"
#include "text/text.hpp"

namespace moe_router::cli {
namespace {

constexpr int kExitRefused = 1;
constexpr int kExitWrongCall = 2;

struct Subcommand {
  const char* name;
  std::unique_ptr<Command> (*make)();
  const char* summary;
};

constexpr std::array kSubcommands{
    Subcommand{"route", route_command, "Route a safetensors file, or a random batch"},
    Subcommand{"load", load_command, "Show which experts are hot or unused, from saved routes"},
    Subcommand{"info", info_command, "Show the resolved settings, and the chosen backend with why"},
    Subcommand{"backends", backends_command, "List the plugins that can be found"},
    Subcommand{"bench", bench_command, "Time the C API's route call, or the whole dispatch stage"},
    Subcommand{"conformance", conformance_command, "Test one backend against the reference"},
    Subcommand{"paths", paths_command,
               "Print where the headers and the CMake and pkg-config files are"},
};

constexpr const char* kFooter = R"(Examples:
  moe-router route deepseek-v3 --random 4096
  moe-router route router.yaml input.safetensors --output routes.safetensors
  moe-router info path/to/model --device cuda

`moe-router SUBCOMMAND --help` lists its options.
Exit 0 is success, 1 a refusal, and 2 a wrong call.)";

int complain(int exit_code, const std::string& message) {
  const std::string lines = "moe-router: " + message;
  for (const std::string_view line : split(lines, '\n')) {
    std::fprintf(stderr, "%s\n", printable(line).c_str());
  }
  return exit_code;
}

void add_option(CLI::App& app, const Option& option) {
  const auto take_all = [option](const std::vector<std::string>& values) {
    for (const std::string& value : values) {
      if (value.empty()) throw WrongCall(option.name + " is empty");
      option.take(value);
    }
    return true;
  };
  if (option.value_name.empty()) {
    app.add_flag_callback(
        option.name, [option] { option.take(""); }, option.help);
  } else {
    CLI::Option* added = app.add_option(option.name, CLI::callback_t(take_all), option.help);
    added->type_name(option.value_name)->required(option.required);
    if (option.repeats) added->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
    if (option.repeats && added->get_positional()) added->expected(-1)->allow_extra_args();
  }
  if (!option.goes_with.empty()) app.get_option(option.name)->needs(option.goes_with);
}

int run(int argc, char** argv) {
  CLI::App app("One Mixture-of-Experts router for every device", "moe-router");
  app.set_version_flag("--version", std::string("moe-router ") + moer_version());
  app.require_subcommand(0, 1);
  std::map<std::string, std::unique_ptr<Command>> commands;
  for (const Subcommand& row : kSubcommands) {
    CLI::App* parser = app.add_subcommand(row.name, row.summary);
    commands[row.name] = row.make();
    for (const Option& option : commands[row.name]->options()) add_option(*parser, option);
  }
  app.footer(kFooter);  // last, or the subcommands would inherit it
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& failure) {
    throw WrongCall(failure.what());
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kExitWrongCall;
  }
  commands[app.get_subcommands().front()->get_name()]->run();
  return 0;
}

}  // namespace
}  // namespace moe_router::cli

int main(int argc, char** argv) {
  using namespace moe_router::cli;
  std::signal(SIGXFSZ, SIG_IGN);  // a write past the limit then fails, and its file is removed
  try {
    const int exit_code = run(argc, argv);
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return exit_code;
    return complain(kExitRefused, "cannot write to standard output");
  } catch (const WrongCall& failure) {
    return complain(kExitWrongCall,
                    std::string(failure.what()) + "\nRun with --help for the usage.");
  } catch (const std::bad_alloc&) {
    return complain(kExitRefused, "out of memory");
  } catch (const std::exception& failure) {
    return complain(kExitRefused, failure.what());
  }
}
