# The peer is oneDNN as Intel ships it, on its own OpenMP threads.
if(NOT TARGET moer_plain_onednn)
  message(STATUS "Leaving out the gate benchmark: it needs oneDNN, as cpu_amx does")
  return()
endif()
find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(bench_gate main.cpp contenders.cpp report.cpp)
target_link_libraries(bench_gate PRIVATE moer_conformance moer_baseline moer_plain_onednn
                      OpenMP::OpenMP_CXX fmt::fmt-header-only)
add_dependencies(bench_gate moe_router_cpu_generic moe_router_cpu_amx)
