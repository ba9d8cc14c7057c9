// A CUDA library that is opened at run time, so that the plugin loads without it.
#pragma once

#include <string>
#include <vector>

namespace moe_router::cuda {

class Library {
 public:
  // Takes the first that the process has already, or else the first that loads, and keeps it for
  // the life of the process. `what` names it in errors.
  Library(std::string what, const std::vector<std::string>& files);

  [[nodiscard]] void* address_of(const char* name) const;

 private:
  std::string what_;
  void* handle_ = nullptr;
};

// Declares a member `name` that is `function` from `library`. CUDA's headers rename some functions
// by macro, so the symbol's name is taken after expansion.
#define MOER_SYMBOL_NAME(function) #function
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is a declarator
#define MOER_IMPORT(name, function) \
  decltype(&(function)) name =      \
      reinterpret_cast<decltype(&(function))>(library.address_of(MOER_SYMBOL_NAME(function)))
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace moe_router::cuda
