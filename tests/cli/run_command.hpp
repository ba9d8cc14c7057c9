// Running the real command, and making and reading its tensors.
#pragma once

#include <cstring>

#include "checkpoint/safetensors.hpp"
#include "support/paths.hpp"
#include "support/process.hpp"
#include "support/refusal.hpp"

namespace moe_router::test {

using Words = std::vector<std::string>;

inline std::string command_path() { return build_dir() / "bin/moe-router"; }

inline Finished moe_router(Words words) {
  words.insert(words.begin(), command_path());
  return run(words);
}

inline std::string answer(const Words& words) {
  const Finished done = moe_router(words);
  REQUIRE_MESSAGE(done.exit_code == 0, done.err);
  CHECK(done.err.empty());
  return done.out;
}

inline void check_fails(const Finished& done, int exit_code, const std::string& message) {
  CHECK_MESSAGE(done.exit_code == exit_code, done.err);
  CHECK(done.out.empty());
  check_holds(done.err, message);
}

template <class Element>
std::vector<Element> elements(const checkpoint::Tensor& tensor) {
  const auto* first = reinterpret_cast<const Element*>(tensor.bytes.data());
  return {first, first + tensor.bytes.size() / sizeof(Element)};
}

}  // namespace moe_router::test
