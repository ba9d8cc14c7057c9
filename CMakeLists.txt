cmake_minimum_required(VERSION 3.22)
project(moe_router VERSION 0.3.0 LANGUAGES C CXX
        DESCRIPTION "One Mixture-of-Experts router for every device")

option(MOER_BUILD_COMMAND "Build the moe-router command" ${PROJECT_IS_TOP_LEVEL})
option(MOER_INSTALL "Add to the install tree" ${PROJECT_IS_TOP_LEVEL})
option(MOER_BUILD_TESTS "Build the tests and the examples that they run" ${PROJECT_IS_TOP_LEVEL})
option(MOER_BUILD_BENCHMARKS "Build the benchmarks, for this machine's CPU" OFF)

if(SKBUILD)
  include(python/cmake/RequireHeaders.cmake)
endif()
include(cmake/Settings.cmake)
include(cmake/Plugins.cmake)
find_package(fmt REQUIRED) # header-only, so that there is no shared library to ship
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
# Debian's static yaml-cpp is not position-independent, so a shared library can't take it in.
find_package(yaml-cpp REQUIRED)
if(NOT TARGET yaml-cpp::yaml-cpp) # before 0.8
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()

set(folders plugin_api host kernels/cpu kernels/gpu plugins)
if(MOER_BUILD_COMMAND OR MOER_BUILD_TESTS OR MOER_BUILD_BENCHMARKS)
  list(APPEND folders tools/conformance tools/checkpoint tools/cli)
endif()
if(MOER_INSTALL)
  include(GNUInstallDirs)
else()
  set(unasked EXCLUDE_FROM_ALL) # CMake then drops the folder's install rules too
endif()
foreach(folder ${folders})
  add_subdirectory(${folder} ${unasked})
endforeach()

if(MOER_BUILD_COMMAND)
  set_target_properties(moer_cli PROPERTIES EXCLUDE_FROM_ALL OFF)
endif()
if(NOT PROJECT_IS_TOP_LEVEL OR NOT MOER_INSTALL)
  # Nothing links the plugins, yet a program that links the host can't run without them.
  add_dependencies(moer_host moer_plugins)
endif()
if(MOER_INSTALL)
  include(cmake/Install.cmake)
endif()

if(SKBUILD)
  add_subdirectory(python)
endif()
if(MOER_BUILD_TESTS)
  enable_testing()
  add_subdirectory(host_example)
  add_subdirectory(tests)
endif()
if(MOER_BUILD_BENCHMARKS)
  add_subdirectory(tools/benchmarks)
endif()
