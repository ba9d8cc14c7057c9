// moe-router inside another CMake project.
#include <dlfcn.h>

#include <thread>

#include "succeed.hpp"
#include "support/paths.hpp"

namespace moe_router::test {
namespace {

namespace fs = std::filesystem;

// A copy, built in its own build/ with this build's flags, so that ccache has the objects.
class Parent {
 public:
  Parent() {
    for (const char* part : {"CMakeLists.txt", "cmake", "configs", "host", "kernels", "plugin_api",
                             "plugins", "tools"}) {
      fs::copy(source_dir() / part, folder_.path() / part, fs::copy_options::recursive);
    }
  }

  [[nodiscard]] fs::path build() const { return folder_.path() / "build"; }

  void configure(const std::string& way, const std::string& build_type,
                 const std::string& option = "-DMOER_XPU=OFF") const {
    succeed({MOER_CMAKE, "-S", source_dir() / "tests/install/parent", "-B", build(), "-DWAY=" + way,
             "-DSOURCE=" + folder_.path().string(), "-DCMAKE_BUILD_TYPE=" + build_type,
             std::string("-DCMAKE_CXX_COMPILER_LAUNCHER=") + MOER_LAUNCHER,
             std::string("-DMOER_WERROR=") + MOER_WERROR, "-DMOER_CPU_AMX=OFF", "-DMOER_CUDA=OFF",
             "-DMOER_XPU=OFF", option});
  }

  void make(const std::string& target) const {
    succeed({MOER_CMAKE, "--build", build(), "--target", target, "--parallel",
             std::to_string(std::thread::hardware_concurrency())},
            {"CCACHE_BASEDIR=" + folder_.path().string()});
  }

 private:
  TempDir folder_;
};

TEST_CASE("a parent keeps its build type and its settings") {
  const Parent parent;
  parent.configure("add_subdirectory", "");
  const std::string cache = read_file(parent.build() / "CMakeCache.txt");
  CHECK(has(cache, "CMAKE_BUILD_TYPE:STRING=\n"));
  CHECK_FALSE(has(cache, "CMAKE_INSTALL_LIBDIR"));
  CHECK_FALSE(fs::exists(parent.build() / "compile_commands.json"));
}

TEST_CASE("a parent can ask for the command without the install rules") {
  const Parent parent;
  parent.configure("add_subdirectory", "Release", "-DMOER_BUILD_COMMAND=ON");
  CHECK(has(succeed({MOER_CMAKE, "--build", parent.build(), "--target", "help"}), "moer_cli"));
}

TEST_CASE("a parent's program runs, and nothing else is built or installed") {
  const Parent parent;
  for (const std::string way : {"add_subdirectory", "FetchContent"}) {
    CAPTURE(way);
    parent.configure(way, "Release");
    fs::remove(parent.build() / "moe_router/lib/moe_router/libmoe_router_cpu_generic.so");
    parent.make("client");
    CHECK(succeed({parent.build() / "client", "cpu_generic"}) == kClientOutput);
    CHECK(has(run({parent.build() / "client", "cuda"}).err, "put nvcc on PATH"));

    parent.make("all");
    CHECK_FALSE(fs::exists(parent.build() / "moe_router/bin/moe-router"));
    CHECK_FALSE(fs::exists(parent.build() / "moe_router/tests"));
    const TempDir prefix;
    succeed({MOER_CMAKE, "--install", parent.build(), "--prefix", prefix.path()});
    CHECK(read_file(parent.build() / "install_manifest.txt") == prefix.path() / "bin/client");
  }
}

TEST_CASE("a debug build's plugin has every symbol that it needs") {
  const Parent parent;
  parent.configure("add_subdirectory", "Debug");
  parent.make("moe_router_cpu_generic");
  const fs::path plugin = parent.build() / "moe_router/lib/moe_router/libmoe_router_cpu_generic.so";
  CHECK(dlopen(plugin.c_str(), RTLD_NOW) != nullptr);
}

}  // namespace
}  // namespace moe_router::test
