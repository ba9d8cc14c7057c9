#include "output.hpp"

#include <unistd.h>

#include <climits>
#include <csignal>

#include "checkpoint/safetensors.hpp"
#include "command.hpp"

namespace moe_router::cli {
namespace {

// Never freed, since a signal may come at any time.
char partial_path[PATH_MAX];

void remove_partial_and_end(int signal) {
  unlink(partial_path);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void remove_on_signal(const std::filesystem::path& partial) {
  partial.native().copy(partial_path, sizeof(partial_path) - 1);
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) {
    // A signal that the caller ignores, as nohup does, stays ignored.
    if (std::signal(signal, remove_partial_and_end) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

}  // namespace

void check_output(const std::string& path) {
  if (path == "-" && isatty(STDOUT_FILENO) != 0) {
    throw WrongCall("--output - writes a binary file, and standard output is a terminal");
  }
}

void write_output(const std::string& path, const checkpoint::Tensors& tensors) {
  if (path == "-") {
    checkpoint::write_safetensors_to(checkpoint::File(STDOUT_FILENO, "standard output"), tensors);
  } else {
    checkpoint::write_safetensors(path, tensors, remove_on_signal);
  }
}

}  // namespace moe_router::cli
