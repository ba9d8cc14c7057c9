// What this CPU can run, found apart from the code under test.
#pragma once

#include <fstream>
#include <iterator>
#include <set>
#include <string>

namespace moe_router::test {

// `flag` as /proc/cpuinfo spells it, such as "avx512bw".
inline bool cpu_has(const std::string& flag) {
  std::ifstream info("/proc/cpuinfo");
  using Words = std::istream_iterator<std::string>;
  static const std::set<std::string> words(Words(info), Words{});
  return words.contains(flag);
}

}  // namespace moe_router::test
