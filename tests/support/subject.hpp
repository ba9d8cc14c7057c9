// A plugin under test. It needs no test framework, so that scripts/gpu-check can use it; a failed
// check throws.
#pragma once

#include <dlfcn.h>

#include "cases/typical.hpp"
#include "driver/plugin_target.hpp"
#include "moe_router/kit/error.hpp"

namespace moe_router::test {

inline const moer_plugin& open_plugin(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, MOER_PLUGIN_SYMBOL) : nullptr;
  if (entry == nullptr) throw std::runtime_error(dlerror());
  return *reinterpret_cast<moer_get_plugin_fn>(entry)();
}

template <class AnyCase>
void require_identical(const conformance::Verdict& verdict, const AnyCase& test) {
  if (verdict.level == conformance::Level::kIdentical) return;
  throw std::runtime_error(verdict.difference + "\n" + test.describe());
}

// A plugin's table with the options and the stream to create it with.
struct Subject {
  const moer_plugin& plugin;
  conformance::BackendOptions options = {};
  const moer_stream* stream = nullptr;

  template <class AnyCase>
  [[nodiscard]] conformance::Target target(const AnyCase& test) const {
    return conformance::plugin_target(plugin, test, options, stream);
  }

  template <class AnyCase>
  void check(const AnyCase& test) const {
    require_identical(conformance::check(test, target(test)), test);
  }

  // The error that creating it gives, or nothing.
  [[nodiscard]] std::string refusal() const {
    try {
      conformance::create_backend(plugin, {options, stream},
                                  conformance::plain_routing(8, 2, MOER_SCORING_SOFTMAX), 0);
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  }
};

}  // namespace moe_router::test
