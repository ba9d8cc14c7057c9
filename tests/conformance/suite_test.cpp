// `moe-router conformance` on right backends, and on those of Variants.cmake.
#include <doctest/doctest.h>

#include "support/cpu.hpp"
#include "support/paths.hpp"
#include "support/process.hpp"
#include "support/skip.hpp"

using namespace moe_router::test;

namespace {

Finished conformance(const std::string& backend, const std::vector<std::string>& more = {}) {
  std::vector<std::string> words{build_dir() / "bin/moe-router", "conformance", "--backend",
                                 backend};
  words.insert(words.end(), more.begin(), more.end());
  return run(words);
}

std::string variant(const std::string& name) {
  return build_dir() / "tests/variants" / ("libmoe_router_" + name + ".so");
}

bool says(const Finished& finished, const std::string& words) {
  const bool found = (finished.out + finished.err).find(words) != std::string::npos;
  if (!found) MESSAGE("no \"" << words << "\" in:\n" << finished.out << finished.err);
  return found;
}

std::string rest_of_line(const Finished& finished, const std::string& start) {
  REQUIRE(says(finished, start));
  const size_t begin = finished.out.find(start) + start.size();
  return finished.out.substr(begin, finished.out.find('\n', begin) - begin);
}

void check_caught(const Finished& finished, const std::string& words) {
  CHECK(finished.exit_code == 1);
  CHECK(says(finished, "Right          no"));
  const std::string reason = rest_of_line(finished, "FAILED: ");
  CHECK_MESSAGE(reason.find(words) != std::string::npos, reason);
  const Finished again = run({"sh", "-c", rest_of_line(finished, "repeat: ")});
  CHECK(again.exit_code == 1);
  CHECK(rest_of_line(again, "FAILED: ") == reason);
}

void check_bit_identical(const std::string& backend) {
  const Finished finished = conformance(backend, {"--cases", "200", "--seed", "100001", "--json"});
  CHECK(finished.exit_code == 0);
  CHECK(says(finished, R"({"right":true,"bit_identical":true,"ran":200,"refused":0,)"));
}

}  // namespace

TEST_CASE("cpu_generic is bit-identical, and refuses no case") {
  check_bit_identical("cpu_generic");
}

TEST_CASE("cpu_amx is bit-identical, and refuses no case") {
  if (!MOER_HAS_CPU_AMX) return skip("conformance of cpu_amx", "the plugin was not built");
  if (!cpu_has("avx512bw")) return skip("conformance of cpu_amx", "this CPU lacks AVX-512");
  check_bit_identical("cpu_amx");
}

TEST_CASE("the template for a device is bit-identical, and refuses no case") {
  check_bit_identical(variant("acme"));
}

TEST_CASE("each wrong backend is caught, and the printed command repeats its failure") {
  const std::vector<std::pair<std::string, std::string>> faults{
      {"bias_in_weights", "weights["},
      {"ties_reversed", "ids["},
      {"dropped_groups_zero", "ids["},
      {"scale_twice", "weights["},
      {"strides_ignored", ""},
      {"write_past_end", ""},
      {"workspace_too_small", "wrote past the end of the workspace"},
      {"bias_narrowed", "ids["},
      {"crashes", "crashed: Aborted"},
      {"exits", "crashed: exited with status 0"},
      {"wears_out", "crashed: Aborted"},
      {"fails_late", "a valid call failed: no replay"},
      {"takes_any_use", "accepted uses 0x1, which probe does not declare"},
      {"takes_any_option", "accepted an unknown backend option"},
      {"takes_any_field", "accepted a longer moer_routing"},
      {"hides_setting", "accepted scoring_func: sparsemixer, which probe does not declare"},
      {"inexact_gate", "logits_out[0, 0]"},
      {"plan_ignores_map", ", wanted "},
      {"inexact_permute", "rows[0, 0]"},
      {"inexact_combine", "output[0, 0]"},
      {"short_route", "ids[0, 0] was not written"},
      {"short_combine", "in a batch of 66"},
      {"takes_any_stream", "accepted a stream of the unknown kind 0xffff in route"},
      {"takes_vendors_streams", "accepted a stream of the unknown kind 0x7fffffff in route"},
  };
  for (const auto& fault : faults) {
    INFO(fault.first);
    check_caught(conformance(variant(fault.first)), fault.second);
  }
}

TEST_CASE("a backend that threads can't share is caught") {
  const Finished finished = conformance(variant("unshareable"));
  CHECK(finished.exit_code == 1);
  CHECK(says(finished, "4 threads at once"));
}

TEST_CASE("experts may round all that the contract allows") {
  const Finished finished = conformance(variant("plain_experts"), {"--cases", "300"});
  CHECK(finished.exit_code == 0);
  CHECK(says(finished, "300 ran, 0 refused, 0 failed"));
}

TEST_CASE("each fault in experts is caught") {
  for (const std::string fault :
       {"halves_for_interleaved", "multiplier_of_the_gate", "map_ignored", "weights_always_last",
        "clamp_before_silu", "one_gelu", "stale_workspace", "order_follows_batch",
        "unsigned_scales", "empty_slots_times_zero", "always_bf16", "bias_unweighted"}) {
    INFO(fault);
    check_caught(conformance(variant("plain_experts"), {"--set", "backend_options.fault=" + fault}),
                 "output[");
  }
}

TEST_CASE("a hang is a failed case") {
  check_caught(conformance(variant("hangs"), {"--timeout", "1"}), "hung: no answer in 1 s");
}

TEST_CASE("the printed command survives spaces and quotes in a path") {
  const TempDir folder;
  const auto copy = folder.path() / "it's a $plugin.so";
  std::filesystem::copy_file(variant("scale_twice"), copy);
  check_caught(conformance(copy), "weights[");
}

TEST_CASE("a backend may refuse most settings, but one that runs no case does not pass") {
  const Finished narrow = conformance(variant("one_model"), {"--cases", "100"});
  CHECK(narrow.exit_code == 0);
  const std::string counts = rest_of_line(narrow, "Cases ");
  const int ran = std::stoi(counts);
  CHECK((ran > 0 && ran < 50));
  CHECK(says(narrow, " ran, " + std::to_string(100 - ran) + " refused, 0 failed"));

  const Finished idle = conformance(variant("refuses_all"), {"--cases", "20"});
  CHECK(idle.exit_code == 1);
  CHECK(says(idle, "0 ran, 20 refused"));
  CHECK(says(idle, "no case ran"));
}

TEST_CASE("a config's routing settings hold for every case") {
  const Finished finished = conformance(
      variant("one_model"), {source_dir() / "configs/models/deepseek-v3.yaml", "--cases", "20"});
  CHECK(finished.exit_code == 0);
  CHECK(says(finished, "20 ran, 0 refused"));
}

TEST_CASE("so does exact_gate, whether it is on or off") {
  const std::string backend = variant("inexact_gate");
  check_caught(conformance(backend, {"--set", "exact_gate=true"}), "logits_out[0, 0]");
  CHECK(conformance(backend, {"--set", "exact_gate=false", "--cases", "100"}).exit_code == 0);
}

TEST_CASE("a backend that cannot be used is refused with the reason, and a wrong call exits 2") {
  const auto refused = [](const Finished& finished, const std::string& words) {
    return says(finished, words) && finished.exit_code == 1 && finished.out.empty();
  };
  CHECK(refused(conformance("absent"), "libmoe_router_absent.so"));
  CHECK(refused(conformance("cpu_generic", {"--set", "backend_options.max_isa=z80"}), "z80"));
  CHECK(refused(conformance("cpu_generic", {"--set", "routing.top_k=2"}), "num_experts"));
  CHECK(conformance("cpu_generic", {"--cases", "0"}).exit_code == 2);
}
