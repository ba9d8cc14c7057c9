# cpu_generic and the reference alone, for a cross compiler that has none of the host's libraries.
cmake_minimum_required(VERSION 3.22)
project(moe_router_neon LANGUAGES C CXX)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
include(${root}/cmake/Settings.cmake)
foreach(folder plugin_api kernels/cpu tools/conformance)
  add_subdirectory(${root}/${folder} ${folder})
endforeach()

add_executable(check_neon check.cpp ${root}/plugins/cpu_generic/backend.cpp)
target_link_libraries(check_neon PRIVATE moer_cpu moer_harness)
moer_add_per_isa_sources(check_neon ../select/cheap_score_error.cpp)
target_link_options(check_neon PRIVATE -static)
