#include "model/folder.hpp"

#include <fmt/format.h>

#include <set>

#include "text/text.hpp"

namespace moe_router::model {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxRefBytes = 1024;

fs::path config_in(const fs::path& folder) {
  const bool mistral = !is_there(folder / "config.json") && is_there(folder / "params.json");
  return folder / (mistral ? "params.json" : "config.json");
}

// The revision that `main` names, as the hub's client would take, or else the only one.
ConfigFiles config_in_cache(const fs::path& cache) {
  const fs::path snapshots = cache / "snapshots";
  std::set<std::string> revisions;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(snapshots, unreadable)) {
    if (entry.is_directory(unreadable)) revisions.insert(entry.path().filename());
  }
  const std::string found = revisions.empty() ? "none" : joined(revisions);
  if (const fs::path ref = cache / "refs/main"; is_there(ref)) {
    const std::string revision(trimmed(read_bytes(ref, kMaxRefBytes)));
    if (revisions.contains(revision)) return {config_in(snapshots / revision), ref};
    refuse_at(ref, fmt::format("names the revision {}, and the snapshots here are: {}",
                               in_quotes(revision), found));
  }
  if (revisions.size() == 1) return {config_in(snapshots / *revisions.begin())};
  refuse_at(snapshots, "no refs/main says which to read, so give the folder of one of: " + found);
}

}  // namespace

ConfigFiles find_config(const fs::path& file_or_folder) {
  const fs::path path = absolute(file_or_folder);
  std::error_code unknown;  // read_bytes says what is wrong with the path
  if (!is_directory(path, unknown)) return {path};
  if (is_there(config_in(path))) return {config_in(path)};
  if (is_directory(path / "snapshots", unknown)) return config_in_cache(path);
  if (equivalent(path, path / "../snapshots", unknown)) return config_in_cache(path / "..");
  return {config_in(path)};
}

}  // namespace moe_router::model
