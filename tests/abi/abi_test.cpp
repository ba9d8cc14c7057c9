// What was released keeps working: symbols, constants, types, and binaries from the old headers.
#include <doctest/doctest.h>

#include <array>
#include <sstream>

#include "support/paths.hpp"
#include "support/process.hpp"
#include "support/skip.hpp"

using namespace moe_router::test;
namespace fs = std::filesystem;

namespace {

fs::path host_library() { return build_dir() / "lib/libmoe_router.so"; }
// Of ABI 1.
const std::array<std::string, 2> kReleasedMinors{"0", "1"};

fs::path released(const std::string& file) { return build_dir() / "tests/abi" / file; }
fs::path frozen_plugin(const std::string& minor) {
  return released("libmoe_router_frozen_" + minor + ".so");
}

std::string exports(const fs::path& library) {
  return run({"nm", "-D", "--defined-only", "-j", library}).out;
}

std::string macros(const fs::path& plugin_headers, const fs::path& host_headers) {
  return run({MOER_CC, "-dM", "-E", "-I", plugin_headers, "-include", "moe_router/plugin.h",
              host_headers / "moe_router/router.h"})
      .out;
}

bool is_installed(const std::string& tool, const std::string& what) {
  if (run({tool, "--version"}).exit_code == 0) return true;
  skip(what, tool + " is not installed");
  return false;
}

Finished check_abi(const fs::path& root, const fs::path& library,
                   const std::string& compiler = MOER_CC) {
  return run({root / "scripts/abi", "check", library}, {"CC=" + compiler});
}

void edit(TempDir& root, const std::string& header, const std::string& old,
          const std::string& now) {
  std::string text = read_file(root.path() / header);
  REQUIRE(text.find(old) != std::string::npos);
  root.write(header, text.replace(text.find(old), old.size(), now));
}

}  // namespace

TEST_CASE("each plugin exports one symbol") {
  int plugins = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(build_dir() / "lib/moe_router")) {
    if (!file.path().filename().string().starts_with("libmoe_router_")) continue;
    CHECK_MESSAGE(exports(file) == "moer_get_plugin\n", file.path());
    ++plugins;
  }
  CHECK(plugins > 0);
}

TEST_CASE("every released constant keeps its value") {
  const std::string now =
      macros(source_dir() / "plugin_api/include", source_dir() / "host/include");
  for (const std::string& minor : kReleasedMinors) {
    const fs::path frozen = source_dir() / ("tests/abi/frozen/1." + minor);
    std::istringstream lines(macros(frozen, frozen));
    int constants = 0;
    for (std::string line; std::getline(lines, line);) {
      if (!line.starts_with("#define MOER_") || line.starts_with("#define MOER_ABI_MINOR"))
        continue;
      CHECK_MESSAGE(now.find(line + "\n") != std::string::npos, line);
      ++constants;
    }
    CHECK(constants > 50);
  }
}

TEST_CASE("a client built from the released headers routes, through an old plugin and a new one") {
  for (const std::string& minor : kReleasedMinors) {
    for (const std::string& backend : {frozen_plugin(minor).string(), std::string("cpu_generic")}) {
      const Finished finished = run({released("client_" + minor), backend});
      CHECK_MESSAGE(finished.out == "3 0.75 1 0.25\n", finished.err);
    }
  }
}

TEST_CASE("a plugin built from the released headers conforms") {
  for (const std::string& minor : kReleasedMinors) {
    const Finished finished = run({build_dir() / "bin/moe-router", "conformance", "--backend",
                                   frozen_plugin(minor), "--cases", "100", "--seed", "5001"});
    CHECK_MESSAGE(finished.exit_code == 0, finished.out << finished.err);
  }
}

TEST_CASE("a new plugin serves a released host, and touches nothing past that host's structs") {
  const fs::path plugin = build_dir() / "lib/moe_router/libmoe_router_cpu_generic.so";
  for (const std::string& minor : kReleasedMinors) {
    const Finished finished = run({released("released_host_" + minor), plugin});
    CHECK_MESSAGE(finished.exit_code == 0, finished.err);
    CHECK(finished.out == std::string("3 0.75 1 0.25\n") + (minor == "0" ? "" : "rows 1 0\n"));
  }
}

TEST_CASE("abidiff finds the baseline's ABI, whichever compiler is used") {
  for (const std::string compiler : {MOER_CC, "clang"}) {
    if (!is_installed("abidiff", "the ABI baseline") ||
        !is_installed(compiler, "the ABI baseline with it"))
      continue;
    const Finished finished = check_abi(source_dir(), host_library(), compiler);
    CHECK_MESSAGE(finished.exit_code == 0, finished.out << finished.err);
  }
}

TEST_CASE("abidiff fails when a type, a signature or the library's symbols change") {
  if (!is_installed("abidiff", "changes to the ABI")) return;
  TempDir root;
  for (const char* part : {"scripts", "plugin_api/include", "host/include", "tests/abi"}) {
    fs::create_directories(root.path() / part);
    fs::copy(source_dir() / part, root.path() / part, fs::copy_options::recursive);
  }
  fs::path library = host_library();
  std::string named;
  SUBCASE("a field is put in the middle") {
    edit(root, "plugin_api/include/moe_router/types.h", "int32_t top_k;",
         "int64_t early; int32_t top_k;");
    named = "early";
  }
  SUBCASE("a parameter changes its type") {
    edit(root, "host/include/moe_router/router.h", "int32_t probe", "int64_t probe");
    named = "moer_list_backends";
  }
  SUBCASE("a plugin's slot changes") {
    edit(root, "plugin_api/include/moe_router/plugin.h", "(*destroy)(", "(*destroy)(int, ");
    named = "destroy";
  }
  SUBCASE("the library lacks a function") {
    library = frozen_plugin("0");
    named = "moer_route";
  }
  const Finished finished = check_abi(root.path(), library);
  CHECK(finished.exit_code == 1);
  CHECK_MESSAGE(finished.out.find(named) != std::string::npos, finished.out << finished.err);
}
