// `route --output`.
#pragma once

#include <string>

#include "checkpoint/tensor.hpp"
#include "moe_router/router.hpp"

namespace moe_router::cli {

class Output {
 public:
  // "-" is standard output, and a WrongCall on a terminal. Empty is no output.
  explicit Output(std::string path);

  // Each throws a WrongCall if the output is one of these files, under any name.
  void protect(const std::filesystem::path& source) const;
  // The model's config and all its weights, and the plugins that the config could load.
  void protect_files_of(const Config& config) const;
  void protect_loaded_libraries() const;

  // A file is replaced in one step: neither a failure nor a signal such as Ctrl-C leaves a part of
  // one behind.
  void write(const checkpoint::Tensors& tensors) const;

 private:
  std::string path_;
  std::filesystem::path existing_;  // empty unless the output is a regular file already
};

}  // namespace moe_router::cli
