// What an engine may do to its process around the router.
#include <dlfcn.h>

#include <atomic>
#include <cfenv>
#include <clocale>
#include <locale>
#include <thread>

#include "cases/typical.hpp"
#include "host/fixture.hpp"
#include "support/paths.hpp"
#include "support/process.hpp"
#include "support/skip.hpp"

using namespace moe_router;
using namespace moe_router::test;

namespace {

constexpr const char* kFractions =
    "routing: {routed_scaling_factor: 2.827, renormalize_epsilon: 1.5e-20, logit_softcap: 300.5,"
    " num_physical_experts: 20000, num_fused_shared_experts: 1, shared_expert_weight: 0.1}";

void flush_to_zero() {
  std::fenv_t mode;
  std::fegetenv(&mode);
#if defined(__x86_64__)
  mode.__mxcsr |= 0x8040;  // FTZ and DAZ
#else
  mode.__fpcr |= 1 << 24;  // FZ
#endif
  std::fesetenv(&mode);
}

bool flushes_to_zero() {
  volatile float tiny = 1e-30F;
  return tiny * 1e-10F == 0;
}

// A new router's description, and its routes where logits, weights and a setting are subnormal.
std::string everything(const std::vector<float>& logits) {
  std::string all;
  for (const char* yaml : {kFractions,
                           "routing: {scoring_func: none, renormalize: false, "
                           "num_fused_shared_experts: 1, shared_expert_weight: 1e-40}"}) {
    const Router router(config_with(yaml).set("threads", "2"));
    Batch batch(router, kManyTokens);
    batch.source.data = const_cast<float*>(logits.data());
    const std::vector<int32_t>& bits = batch.route();
    all.append(router.describe())
        .append(reinterpret_cast<const char*>(bits.data()), bits.size() * 4);
  }
  return all;
}

std::vector<float> half_subnormal_logits() {
  std::vector<float> logits =
      conformance::typical_case(1, router_with().routing(), {kManyTokens, MOER_F32})
          .in["logits"]
          .numbers();
  for (size_t i = 0; i < logits.size(); ++i) logits[i] *= i / kExperts % 2 == 0 ? 1e-41F : 1;
  return logits;
}

}  // namespace

TEST_CASE("a child forked while the pool is busy routes, on threads of its own") {
  const Router router(config_with("threads: 2"));
  Batch busy(router, 8 * kManyTokens);
  Batch batch(router, kManyTokens);
  const std::vector<int32_t> expected = batch.route();
  const std::jthread engine([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) router.route(busy.args);
  });
  for (int fork = 0; fork < 20; ++fork) {
    CHECK(in_child([&] {
            const Router fresh(config_with("threads: 2"));
            const bool same =
                batch.route() == expected && Batch(fresh, kManyTokens).route() == expected;
            return same ? std::to_string(pool_threads().size()) : "differs";
          }) == "1");
  }
}

TEST_CASE("flush-to-zero and the rounding mode change nothing, and stay as the caller set them") {
  const std::vector<float> logits = half_subnormal_logits();
  const std::string got = in_child([&] {
    flush_to_zero();
    std::fesetround(FE_UPWARD);
    const std::string all = everything(logits);
    return flushes_to_zero() && std::fegetround() == FE_UPWARD ? all : "the mode was lost";
  });
  const std::string expected = everything(logits);
  CHECK_MESSAGE((got == expected), got.substr(0, 500));
}

TEST_CASE("a comma-decimal locale changes nothing") {
  const TempDir locales;
  if (run({"localedef", "-i", "de_DE", "-f", "ISO-8859-1", locales.path() / "de_DE"}).exit_code !=
      0) {
    return skip("a comma-decimal locale", "localedef cannot build de_DE; install locales");
  }
  const std::vector<float> logits = half_subnormal_logits();
  const std::string got = in_child([&] {
    setenv("LOCPATH", locales.path().c_str(), 1);
    std::locale::global(std::locale("de_DE"));
    return std::to_string(0.5) == "0,500000" ? everything(logits) : "the locale has no comma";
  });
  CHECK_MESSAGE((got == everything(logits)), got.substr(0, 500));
}

TEST_CASE("the host stays mapped after dlclose, since its workers are still running its code") {
  // This program is linked to the host, so only a copy could ever be unloaded.
  TempDir folder;
  const auto copy = folder.write("copy.so", read_file(build_dir() / "lib/libmoe_router.so"));
  CHECK(in_child([&] {
          void* library = dlopen(copy.c_str(), RTLD_NOW | RTLD_LOCAL);
          if (library == nullptr) return std::string(dlerror());
          dlclose(library);
          return std::to_string(read_file("/proc/self/maps").find(copy) != std::string::npos);
        }) == "1");
}
