// Chooses a router's backend among the candidates that its config allows.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "backend.hpp"
#include "discovery.hpp"

namespace moe_router {
namespace {

namespace fs = std::filesystem;

bool is_path(const std::string& candidate) { return candidate.starts_with('/'); }

// The device that a backend's name suggests: the "cuda" of "cuda" and "cuda_fast".
std::string_view family_of(std::string_view name) { return name.substr(0, name.find('_')); }

std::vector<std::string> automatic_candidates(const std::string& device, const SearchPath& search) {
  if (device == kCpu) return {"cpu_amx", "cpu_generic"};
  std::vector<std::string> names;
  for (const PluginFile& file : search.list()) {
    if (file.name == device || file.name.starts_with(device + "_")) names.push_back(file.name);
  }
  if (names.empty()) names.push_back(device);  // so that the refusal says where it was looked for
  return names;
}

// Without `device:`, one backend, or several of one family, run on their own device. A mixed list
// does not, since the caller could not know where its tensors must live.
bool takes_own_device(const ResolvedConfig& config) {
  const auto in_first_family = [&](const std::string& candidate) {
    return !is_path(candidate) && family_of(candidate) == family_of(config.backends.front());
  };
  return !config.device_stated && !config.backends.empty() &&
         (config.backends.size() == 1 || std::ranges::all_of(config.backends, in_first_family));
}

void check_device_settings(const ResolvedConfig& config, std::string_view device) {
  if (device == kCpu && config.device_index > 0) {
    refuse_call(
        fmt::format("device is cpu:{}, wanted cpu, which has no index", config.device_index));
  }
  if (device != kCpu && config.threads) {
    refuse_call(
        fmt::format("threads is for device cpu only, but the device is {}", printable(device)));
  }
}

std::string wrong_device(std::string_view found, const ResolvedConfig& config) {
  return fmt::format("is for device {}, but device is {}{}", printable(found), config.device,
                     config.device_stated ? "" : " by default");
}

// What can be refused before a library is opened, and with it a GPU's runtime.
void check_before_loading(const ResolvedConfig& config) {
  if (takes_own_device(config)) return;
  check_device_settings(config, config.device);
  for (const std::string& name : config.backends) {
    if ((name == "cuda" || name == "xpu") && name != config.device) {
      refuse_call(fmt::format("backend {} {}", name, wrong_device(name, config)));
    }
  }
}

// Whether a later candidate may serve what this one refused. It may know an option that this one
// does not; an option that is simply wrong is refused by them all.
bool may_pass_over(moer_status status, const ResolvedConfig& config) {
  return status == MOER_UNAVAILABLE || status == MOER_UNSUPPORTED ||
         (status == MOER_INVALID_ARGUMENT && !config.backend_options.empty());
}

// A build leaves out a GPU plugin whose compiler it doesn't find, and pip hides that it said so.
std::string_view how_to_build(std::string_view name) {
  if (name == "cuda") {
    return ". It is built only where nvcc 12 or later is found: put nvcc on PATH and build again, "
           "with -DMOER_CUDA=ON, or for pip --config-settings=cmake.define.MOER_CUDA=ON";
  }
  return name == "xpu" ? ". It is built only where oneAPI's icpx is found" : "";
}

class Chooser {
 public:
  Chooser(const ResolvedConfig& config, const moer_stream* stream)
      : config_(config), stream_(stream), search_(config.plugin_dirs) {}

  ChosenBackend choose() {
    for (const std::string& candidate :
         automatic() ? automatic_candidates(config_.device, search_) : config_.backends) {
      const std::optional<fs::path> path = locate(candidate);
      if (!path) continue;
      if (auto backend = try_plugin(*path)) return {std::move(backend), *path, why()};
    }
    if (refusals_.size() == 1) throw Error(status_, refusals_.front());
    throw Error(status_,
                fmt::format("no backend can be used:\n  {}", fmt::join(refusals_, "\n  ")));
  }

 private:
  [[nodiscard]] bool automatic() const { return config_.backends.empty(); }

  std::optional<fs::path> locate(const std::string& candidate) {
    if (is_path(candidate)) return candidate;
    if (auto path = search_.find(candidate)) return path;
    refusals_.push_back(
        printable(fmt::format("backend {} is not installed: found no {}{}", candidate,
                              search_.places(candidate), how_to_build(candidate))));
    return std::nullopt;
  }

  std::shared_ptr<const Backend> try_plugin(const fs::path& path) {
    bool device_fits = true;
    try {
      const moer_plugin table = load_plugin(path);
      device_fits = takes_own_device(config_) || table.device == config_.device;
      if (!device_fits) {
        throw Error(automatic() ? MOER_UNAVAILABLE : MOER_INVALID_ARGUMENT,
                    wrong_device(table.device, config_));
      }
      check_device_settings(config_, table.device);
      return std::make_shared<const Backend>(table, config_, stream_, automatic());
    } catch (const Error& failure) {
      refusals_.push_back(printable(path.string()) + ": " + failure.what());
      if (!may_pass_over(failure.status(), config_) || (!device_fits && !automatic())) {
        throw Error(failure.status(), refusals_.back());
      }
      status_ = std::min(status_, failure.status());
      return nullptr;
    }
  }

  [[nodiscard]] std::string why() const {
    std::string text = automatic() ? "auto: the first that serves device " + config_.device
                                   : "named in the config";
    if (!refusals_.empty()) text += fmt::format("; passed over: {}", fmt::join(refusals_, "; "));
    for (const fs::path& folder : config_.plugin_dirs) {
      std::error_code unreadable;
      if (fs::is_directory(folder, unreadable)) continue;
      text += fmt::format("; plugin folder {} is not there", printable(folder.string()));
    }
    return text;
  }

  const ResolvedConfig& config_;
  const moer_stream* stream_;
  SearchPath search_;
  std::vector<std::string> refusals_;
  // The lowest status is the one that the user can best act on.
  static_assert(MOER_INVALID_ARGUMENT < MOER_UNSUPPORTED && MOER_UNSUPPORTED < MOER_UNAVAILABLE);
  moer_status status_ = MOER_UNAVAILABLE;
};

}  // namespace

ChosenBackend choose_backend(const ResolvedConfig& config, const moer_stream* stream) {
  check_before_loading(config);
  return Chooser(config, stream).choose();
}

}  // namespace moe_router
