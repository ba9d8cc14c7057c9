// The install tree, after it has been moved.
#include <sstream>

#include "succeed.hpp"
#include "support/paths.hpp"

using namespace moe_router::test;
namespace fs = std::filesystem;

namespace {

// A program that loads a sanitized library must be sanitized too.
const std::string kSanitize = sizeof(MOER_SANITIZE) > 1 ? "-fsanitize=" MOER_SANITIZE : "";

const fs::path& prefix() {
  static const TempDir folder;
  static const fs::path moved = [] {
    succeed({MOER_CMAKE, "--install", build_dir(), "--prefix", folder.path() / "first"});
    fs::rename(folder.path() / "first", folder.path() / "moved");
    return fs::canonical(folder.path() / "moved");
  }();
  return moved;
}

void build(const fs::path& source, const fs::path& output, const std::string& flags) {
  succeed({MOER_CMAKE, "-S", source, "-B", output, "-DCMAKE_PREFIX_PATH=" + prefix().string()},
          {"CFLAGS=" + flags});
  succeed({MOER_CMAKE, "--build", output});
}

}  // namespace

TEST_CASE("the command finds the library, the plugins and the configs of its own tree") {
  const std::string info =
      succeed({prefix() / "bin/moe-router", "info", "--json", "--backend", "cpu_generic",
               prefix() / "share/moe_router/configs/models/deepseek-v3.yaml"});
  CHECK_MESSAGE(has(info, prefix() / MOER_LIBDIR / "moe_router/libmoe_router_cpu_generic.so"),
                info);
}

TEST_CASE("the library has a SONAME, and nothing points back at the build") {
  CHECK(has(succeed({"readelf", "-d", prefix() / MOER_LIBDIR / "libmoe_router.so"}),
            "soname: [libmoe_router.so.1]"));
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(prefix())) {
    if (!entry.is_regular_file()) continue;
    std::string text = read_file(entry.path());
    if (text.starts_with("\177ELF")) text = succeed({"readelf", "-d", entry.path()});
    CHECK_MESSAGE(!has(text, build_dir().string() + "/"), entry.path());
    CHECK_MESSAGE(!has(text, prefix().parent_path() / "first"), entry.path());
  }
}

TEST_CASE("the runtime component runs without the development files") {
  const TempDir folder;
  succeed(
      {MOER_CMAKE, "--install", build_dir(), "--prefix", folder.path(), "--component", "runtime"});
  CHECK_FALSE(fs::exists(folder.path() / "include"));
  succeed({folder.path() / "bin/moe-router", "conformance", "--backend", "cpu_generic", "--cases",
           "3"});
}

TEST_CASE("a copy of the template builds with CMAKE_PREFIX_PATH alone, and conforms") {
  const TempDir folder;
  fs::copy(prefix() / "share/moe_router/template", folder.path());
  build(folder.path(), folder.path() / "build", "-Wall -Wextra -pedantic -Werror");
  const fs::path plugin = folder.path() / "build/libmoe_router_template.so";
  CHECK(succeed({"nm", "-D", "--defined-only", "-j", plugin}) == "moer_get_plugin\n");
  const std::string report = succeed(
      {prefix() / "bin/moe-router", "conformance", "--backend", "template", "--cases", "300"},
      {"MOE_ROUTER_PLUGIN_PATH=" + plugin.parent_path().string()});
  CHECK_MESSAGE(has(report, "Right          yes"), report);
  CHECK_MESSAGE(has(report, "Bit-identical  no"), report);
}

TEST_CASE("an engine builds with the CMake package") {
  const TempDir folder;
  build(source_dir() / "tests/install/client", folder.path(), kSanitize);
  CHECK(succeed({folder.path() / "client", "cpu_generic"}) == kClientOutput);
}

TEST_CASE("an engine builds with pkg-config and a strict C99 compiler") {
  const TempDir folder;
  std::vector<std::string> compile{MOER_CC,
                                   "-std=c99",
                                   "-pedantic-errors",
                                   source_dir() / "tests/abi/client.c",
                                   "-o",
                                   folder.path() / "client"};
  std::istringstream flags(
      kSanitize + " " +
      succeed({"pkg-config", "--cflags", "--libs", "moe_router"},
              {"PKG_CONFIG_PATH=" + (prefix() / MOER_LIBDIR / "pkgconfig").string()}));
  for (std::string flag; flags >> flag;) compile.push_back(flag);
  succeed(compile);
  CHECK(succeed({folder.path() / "client", "cpu_generic"},
                {"LD_LIBRARY_PATH=" + (prefix() / MOER_LIBDIR).string()}) == kClientOutput);
}

TEST_CASE("the C++ headers need nothing outside the tree") {
  TempDir folder;
  const fs::path source =
      folder.write("all.cpp",
                   "#include <moe_router/router.hpp>\n#include <moe_router/kit/backend.hpp>\n"
                   "#include <moe_router/kit/batch.hpp>\n#include <moe_router/kit/float_mode.hpp>\n"
                   "static_assert(sizeof(moe_router::kit::Batch) > 0);\n");
  succeed({MOER_CXX, "-std=c++20", "-fsyntax-only", "-I", prefix() / "include", source});
}
