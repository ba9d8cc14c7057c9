// Finding, loading and choosing plugins, with real libraries that misbehave.
#include <elf.h>

#include "host/fixture.hpp"
#include "support/paths.hpp"
#include "support/skip.hpp"

using namespace moe_router;
using namespace moe_router::test;
namespace fs = std::filesystem;

namespace {

constexpr int32_t kFakeMark = 77;

fs::path fakes() { return build_dir() / "tests/host_plugins"; }
std::string file_name(const std::string& name) { return "libmoe_router_" + name + ".so"; }
std::string fake(const std::string& name) { return fakes() / file_name(name); }

Router create(const std::string& yaml, const fs::path& folder = fakes()) {
  return Router(config_with(yaml).add_plugin_dir(folder));
}

// Puts a copy of a fake plugin in `folder` under another name.
std::string install(TempDir& folder, const std::string& from, const std::string& as) {
  return folder.write(file_name(as), read_file(fake(from)));
}

void check_not_created(const std::string& yaml, moer_status status,
                       const std::vector<std::string>& words, const fs::path& folder = fakes()) {
  check_refused([&] { create(yaml, folder); }, status, words);
}

void check_maps_no_gpu_library(const Config& config) {
  const Router router(config);
  CHECK(Batch(router, kManyTokens).route().back() != Batch::kUnwritten);
  const Gate gate = make_gate(router);
  CHECK(Batch(router, 64, &gate).route().back() != Batch::kUnwritten);
  check_holds(config.list_backends(false), {R"("name":"cuda")", R"("name":"xpu")"});
  const std::string maps = read_file("/proc/self/maps");
  CHECK(maps.find("libmoe_router_cpu_") != std::string::npos);
  for (const char* library : {"libmoe_router_cuda", "libmoe_router_xpu", "libcuda", "libcublas",
                              "libsycl", "libOpenCL", "libze_", "libur_"}) {
    CHECK_MESSAGE(maps.find(library) == std::string::npos, std::string(library));
  }
}

}  // namespace

TEST_CASE("a CPU run never maps GPU plugins that abort when they are loaded") {
  check_maps_no_gpu_library(config_with().add_plugin_dir(fakes()));
  check_not_created("{device: cpu, backend: cuda}", MOER_INVALID_ARGUMENT,
                    {"backend cuda is for device cuda, but device is cpu"});
  check_not_created("backend: [xpu, cpu_generic]", MOER_INVALID_ARGUMENT, {"cpu by default"});
}

TEST_CASE("a CPU run maps neither real GPU plugin") {
  for (const char* name : {"cuda", "xpu"}) {
    if (!fs::exists(build_dir() / "lib/moe_router" / file_name(name))) {
      return skip("a CPU run beside the real GPU plugins", std::string(name) + " is not built");
    }
  }
  check_maps_no_gpu_library(config_with());
}

TEST_CASE("a faulty plugin is refused at create, with its path and the reason") {
  const std::vector<std::pair<std::string, std::string>> faults{
      {"other_abi", "has ABI major 2, wanted 1"},
      {"no_entry", "does not export moer_get_plugin"},
      {"undefined_symbol", "does not load: undefined symbol: absent_function"},
      {"no_table", "moer_get_plugin returned NULL"},
      {"no_route", "its table has no route"},
      {"tiny_table", "struct_size is 72, wanted at least 80"},
      {"cannot_run", "warp drive"}};
  for (const auto& [name, reason] : faults) {
    check_not_created("backend: " + name, MOER_UNAVAILABLE, {fake(name), reason});
  }
  check_not_created("{backend: plain, uses: [padding_mask, packed]}", MOER_UNSUPPORTED,
                    {fake("plain"), "does not serve packed; it serves padding_mask"});
  check_not_created("{backend: plain, routing: {top_k: 9}}", MOER_UNSUPPORTED,
                    {fake("plain"), "top_k is above 8"});
}

TEST_CASE("a missing plugin's error names each place, and a GPU never falls back to the CPU") {
  check_not_created("backend: absent", MOER_UNAVAILABLE,
                    {fake("absent"), "lib/moe_router/libmoe_router_absent.so"});
  check_not_created("backend: /absent/plugin.so", MOER_UNAVAILABLE,
                    {"/absent/plugin.so", "No such file"});
  check_not_created("device: npu", MOER_UNAVAILABLE, {fake("npu")});
  check_not_created("device: acme:2", MOER_UNAVAILABLE, {fake("acme"), "two devices"});
}

TEST_CASE("a plugin that is cut short anywhere, or is no library for this CPU, is refused") {
  TempDir folder;
  const auto check_file = [&](const std::string& bytes, const std::string& reason) {
    const std::string path = folder.write(file_name("bad"), bytes);
    check_not_created("backend: bad", MOER_UNAVAILABLE, {path, reason}, folder.path());
  };
  const std::string whole = read_file(fake("plain"));
  for (size_t size = 0; size < whole.size(); size += 1 + size / 3) {
    check_file(whole.substr(0, size), "is truncated");
  }
  check_file(whole.substr(0, whole.size() - 1), "is truncated");

  std::string without_sections = whole.substr(0, 5000);
  without_sections.replace(offsetof(Elf64_Ehdr, e_shoff), 8, 8, '\0');
  check_file(without_sections, "is truncated");
  std::string foreign = whole;
  foreign[offsetof(Elf64_Ehdr, e_machine)] = EM_SPARCV9;
  check_file(foreign, "another CPU architecture");
  check_file("version https://git-lfs.github.com/spec/v1\n", "is not a shared library");

  fs::create_directory(folder.path() / file_name("folder"));
  check_not_created("backend: folder", MOER_UNAVAILABLE, {"Is a directory"}, folder.path());
}

TEST_CASE("tables shorter and longer than this release's both load and route") {
  for (const std::string name : {"short_table", "long_table"}) {
    const Router router = create("backend: " + name);
    CHECK(router.uses() == MOER_USE_PADDING_MASK);
    CHECK(Batch(router, 1).route()[kTopK] == kFakeMark);
    router.synchronize();
    check_refused([&] { make_gate(router); }, MOER_UNSUPPORTED, {"does not serve hidden_states"});
  }
}

TEST_CASE("a list is tried in order, and what was passed over is told without control codes") {
  const Router router = create("backend: [absent, cannot_run, plain, cpu_generic]");
  check_holds(router.describe(), {R"("name":"plain")", fake("absent"), "warp drive"});
  try {
    create("backend: [other_abi, cannot_run]");
    FAIL("nothing was refused");
  } catch (const Error& refusal) {
    check_holds(refusal.what(), {fake("other_abi"), "ABI major", fake("cannot_run"), "warp drive"});
    CHECK(std::strchr(refusal.what(), '\x1b') == nullptr);
  }
}

TEST_CASE("auto on a CPU prefers cpu_amx, and says why it passed it over") {
  TempDir folder;
  const auto check_generic = [&](const std::string& yaml, const std::string& why) {
    check_holds(create(yaml, folder.path()).describe(), {R"("name":"cpu_generic")", why});
  };
  SUBCASE("that works") {
    install(folder, "plain", "cpu_amx");
    check_holds(create("", folder.path()).describe(), {R"("isa":"fake")"});
    check_generic("uses: [packed]", "does not serve packed");
    check_generic("backend_options: {max_isa: scalar}", "the only option is flavour");
    check_not_created("backend_options: {colour: red}", MOER_INVALID_ARGUMENT,
                      {"the only option is flavour", "colour is unknown"}, folder.path());
  }
  SUBCASE("that cannot run") {
    install(folder, "cannot_run", "cpu_amx");
    check_generic("", "warp drive");
    check_not_created("backend_options: {flavour: mint}", MOER_INVALID_ARGUMENT,
                      {"warp drive", "flavour is unknown"}, folder.path());
  }
  SUBCASE("that is broken") {
    folder.write(file_name("cpu_amx"), "");
    check_generic("", "is truncated");
  }
}

TEST_CASE("auto on another device opens only the files named for it") {
  TempDir folder;
  install(folder, "cuda", "acmeish");
  install(folder, "plain", "acme_a");
  const std::string path = install(folder, "acme", "acme_b");
  check_holds(create("device: acme:1", folder.path()).describe(),
              {R"("device":"acme:1")", path, "is for device cpu, but device is acme"});
}

TEST_CASE("a named backend brings its own device, unless the config states another") {
  check_holds(create("backend: acme").describe(), {R"("device":"acme")"});
  check_holds(create("backend: " + fake("acme")).describe(), {R"("device":"acme")"});
  check_holds(create("backend: [acme_absent, acme]").describe(), {R"("device":"acme")"});
  check_not_created("{device: cpu, backend: [acme, plain]}", MOER_INVALID_ARGUMENT,
                    {fake("acme"), "is for device acme, but device is cpu"});
}

TEST_CASE("a setting that the device cannot honour is refused") {
  check_not_created("device: cpu:1", MOER_INVALID_ARGUMENT, {"cpu:1"});
  check_not_created("{device: cuda, threads: 2}", MOER_INVALID_ARGUMENT, {"threads", "cuda"});
  check_not_created("{backend: acme, threads: 2}", MOER_INVALID_ARGUMENT, {"threads", "acme"});
  const moer_stream stream{sizeof(stream), MOER_STREAM_CUDA, 0, nullptr};
  check_refused([&] { const Router router(config_with(), &stream); }, MOER_INVALID_ARGUMENT,
                {"cpu has no streams"});
}

TEST_CASE("a device's backend gets the stream and no pool, and its failure reaches the caller") {
  const Router router = create("backend: acme");
  const Router cpu = create("backend: plain");
  Batch batch(cpu, 1);
  moer_stream stream{offsetof(moer_stream, handle), MOER_STREAM_VENDOR, 0, nullptr};
  batch.args.stream = &stream;
  const auto route = [&] { router.route(batch.args); };
  route();
  CHECK(batch.output()[kTopK] == kFakeMark);
  stream.kind = MOER_STREAM_CUDA;
  check_refused(route, MOER_DEVICE_ERROR, {"that stream is not mine"});
  const auto pool = sized<moer_thread_pool>();
  batch.args.pool = &pool;
  check_refused(route, MOER_INVALID_ARGUMENT, {"pool: only device cpu"});
  check_refused([&] { const DeviceBuffer buffer(router, 8); }, MOER_UNSUPPORTED, {"no allocate"});
  check_refused([&] { router.synchronize(); }, MOER_UNSUPPORTED, {"no synchronize"});
}

TEST_CASE("the search goes plugin_dirs, the environment, beside the host, and never the cwd") {
  TempDir first;
  TempDir second;
  const std::string in_first = install(first, "plain", "cpu_generic");
  const std::string in_second = install(second, "plain", "cpu_generic");
  const auto chosen = [&](const std::string& variable, const std::string& yaml) {
    return in_child([&] {
      fs::current_path(first.path());
      setenv("MOE_ROUTER_PLUGIN_PATH", variable.c_str(), 1);
      return std::string(router_with(yaml).describe());
    });
  };
  const std::string variable = ":/absent::" + second.path().string() + ":";
  check_holds(chosen(variable, "plugin_dirs: [" + first.path().string() + "]"), {in_first});
  check_holds(chosen(variable, "plugin_dirs: [/typo]"), {in_second, "/typo is not there"});
  check_holds(chosen("::", ""), {"lib/moe_router/libmoe_router_cpu_generic.so"});
}

TEST_CASE("probing the list says which plugins can run, and why the others cannot") {
  TempDir folder;
  const std::string good = install(folder, "plain", "good");
  install(folder, "cannot_run", "weak");
  // It opens the real GPU plugins too, which the other tests must not find mapped.
  const std::string list =
      in_child([&] { return Config().add_plugin_dir(folder.path()).list_backends(true); });
  check_holds(list, {good + R"(","available":true,"device":"cpu","serves":["padding_mask"])",
                     R"("available":false,"device":"cpu","reason":"this CPU has no)",
                     R"("name":"cpu_generic")"});
}
