#include "library.hpp"

#include <dlfcn.h>

#include <utility>

#include "moe_router/kit/error.hpp"

namespace moe_router::cuda {

Library::Library(std::string what, const std::vector<std::string>& files) : what_(std::move(what)) {
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_NOLOAD);
    if (handle_ != nullptr) return;
  }
  std::string reasons;
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    reasons.append(reasons.empty() ? "" : "; ").append(dlerror());
  }
  throw Error(MOER_UNAVAILABLE, what_ + " cannot be loaded: " + reasons);
}

void* Library::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw Error(MOER_UNAVAILABLE, what_ + " is too old: it has no " + name);
  return address;
}

}  // namespace moe_router::cuda
