# The baseline gets every advantage: this machine's instructions, and fast-math.
add_library(moer_baseline STATIC baseline.cpp)
target_link_libraries(moer_baseline PUBLIC moe_router::plugin_api)
target_compile_options(moer_baseline PRIVATE -O3 -march=native -ffast-math -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(moer_baseline PRIVATE -mprefer-vector-width=512)
endif()

add_library(moer_limits MODULE limits.c)
target_compile_options(moer_limits PRIVATE -O2 -march=native -ffp-contract=fast)

find_package(CLI11 REQUIRED)
add_executable(bench_selection selection.cpp)
target_link_libraries(bench_selection PRIVATE moer_conformance moer_baseline CLI11::CLI11
                      fmt::fmt-header-only)
add_dependencies(bench_selection moe_router_cpu_generic)

# The gate's peer is oneDNN as Intel ships it, on its own OpenMP threads.
if(NOT TARGET moer_plain_onednn)
  message(STATUS "Leaving out the gate benchmark: it needs Intel's build of oneDNN")
  return()
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)
add_executable(bench_gate gate.cpp)
target_link_libraries(bench_gate PRIVATE moer_conformance moer_plain_onednn CLI11::CLI11
                      OpenMP::OpenMP_CXX fmt::fmt-header-only)
add_dependencies(bench_gate moer_cpu_plugins)
