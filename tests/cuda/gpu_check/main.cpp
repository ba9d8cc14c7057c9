// The program behind scripts/gpu-check: gpu_check PLUGIN check|time [--brief]
// --brief does less of the same, for runs under a sanitizer or on the simulated device.
#include <cstdio>
#include <string_view>

#include "outcome.hpp"
#include "parts.hpp"

namespace moe_router::test {
namespace {

int run(const std::string& path, std::string_view mode, bool brief) {
  const moer_plugin& plugin = open_plugin(path);
  if (const std::string refusal = Subject{plugin}.refusal(); !refusal.empty()) {
    throw std::runtime_error("the cuda plugin cannot run here: " + refusal);
  }
  cudaDeviceProp device{};
  require(cudaGetDeviceProperties(&device, 0));
  std::printf("on %s, sm_%d%d\n", device.name, device.major, device.minor);
  const Stream stream;
  const Subject cuda{plugin, {}, stream.get()};
  if (mode == "check") return run_checks(cuda, stream, brief) == 0 ? 0 : 1;
  const Outcome outcome = outcome_of(device.name, run_benchmarks(cuda, stream, brief));
  std::printf("%s\n", outcome.line.c_str());
  return outcome.exit_code;
}

}  // namespace
}  // namespace moe_router::test

int main(int count, char** words) {
  const std::vector<std::string_view> given(words, words + count);
  const bool brief = count == 4 && given[3] == "--brief";
  if ((count != 3 && !brief) || (given[2] != "check" && given[2] != "time")) {
    std::fprintf(stderr, "usage: gpu_check PLUGIN check|time [--brief]\n");
    return 2;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // a run that is cut short still shows its lines
  try {
    return moe_router::test::run(words[1], given[2], brief);
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "error: %s\n", failure.what());
    return 1;
  }
}
