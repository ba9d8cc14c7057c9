# The peer is oneDNN as Intel ships it, on its own OpenMP threads.
if(NOT TARGET moer_plain_onednn)
  message(STATUS "Leaving out the gate benchmark: it needs Intel's build of oneDNN")
  return()
endif()
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(bench_gate main.cpp contenders.cpp)
target_link_libraries(bench_gate PRIVATE moer_conformance moer_plain_onednn CLI11::CLI11
                      OpenMP::OpenMP_CXX fmt::fmt-header-only)
add_dependencies(bench_gate moer_cpu_plugins)
