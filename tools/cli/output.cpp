#include "output.hpp"

#include <link.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <nlohmann/json.hpp>

#include "checkpoint/layer.hpp"
#include "checkpoint/safetensors.hpp"
#include "command.hpp"
#include "text/text.hpp"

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

Output::Output(std::string path) : path_(std::move(path)) {
  if (path_ == "-" && isatty(STDOUT_FILENO) != 0) {
    throw WrongCall("--output - writes a binary file, and standard output is a terminal");
  }
  const std::filesystem::path file = path_ == "-" ? "/dev/stdout" : path_;
  std::error_code absent;
  if (is_regular_file(file, absent)) existing_ = file;
}

void Output::protect(const std::filesystem::path& source) const {
  std::error_code absent;
  if (equivalent(source, existing_, absent)) {
    throw WrongCall("--output would overwrite " + printable(source.string()));
  }
}

void Output::protect_files_of(const Config& config) const {
  if (existing_.empty()) return;
  const std::string text = config.describe();
  const auto described = nlohmann::json::parse(text);
  // Their paths are absolute, and any other entry is a name.
  for (const std::string backend : described.at("config").at("backend")) {
    if (backend.starts_with('/')) protect(backend);
  }
  for (const auto& plugin : nlohmann::json::parse(config.list_backends(false))) {
    protect(plugin.at("path").get<std::string>());
  }
  if (const auto folder = checkpoint::model_folder(text)) {
    for (const std::string file : described.at("model").at("files")) protect(file);
    for (const auto& file : folder->files()) protect(file);
  }
}

void Output::protect_loaded_libraries() const {
  std::vector<std::string> libraries{"/proc/self/exe"};
  const auto add = [](dl_phdr_info* library, size_t /*size*/, void* all) {
    static_cast<std::vector<std::string>*>(all)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(add, &libraries);
  for (const std::string& library : libraries) protect(library);
}

void Output::write(const checkpoint::Tensors& tensors) const {
  if (path_ == "-") {
    checkpoint::write_safetensors_to(checkpoint::File(STDOUT_FILENO, "standard output"), tensors);
  } else {
    checkpoint::write_safetensors(path_, tensors, remove_on_signal);
  }
}

}  // namespace moe_router::cli
