cmake_minimum_required(VERSION 3.22)
project(moe_router VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "One Mixture-of-Experts router for every device")

option(MOER_BUILD_TESTS "Build the tests and the examples that they run" ${PROJECT_IS_TOP_LEVEL})
option(MOER_BUILD_BENCHMARKS "Build the benchmarks, for this machine's CPU" OFF)

include(cmake/Settings.cmake)
include(cmake/Plugins.cmake)

add_subdirectory(plugin_api)
add_subdirectory(host)
add_subdirectory(plugins)
add_subdirectory(conformance)
add_subdirectory(checkpoint)
add_subdirectory(cli)

if(SKBUILD)
  add_subdirectory(python)
endif()
if(MOER_BUILD_TESTS)
  enable_testing()
  add_subdirectory(host_example)
  add_subdirectory(tests)
endif()
if(MOER_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
