find_package(doctest REQUIRED)
include(${doctest_DIR}/doctest.cmake)
set(MOER_SKIP_STATUS 77)

add_library(moer_test_main STATIC support/main.cpp)
target_link_libraries(moer_test_main PUBLIC doctest::doctest moe_router::plugin_api)
target_include_directories(moer_test_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(moer_test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
                           PRIVATE MOER_SKIP_STATUS=${MOER_SKIP_STATUS})
# Test code is not timed, and compiles in half the time unoptimized.
target_compile_options(moer_test_main PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-O0>)
set_source_files_properties(support/paths.cpp PROPERTIES COMPILE_DEFINITIONS
  "MOER_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";MOER_BUILD_DIR=\"${PROJECT_BINARY_DIR}\"")
target_sources(moer_test_main PRIVATE support/paths.cpp support/process.cpp)

# moer_add_test(NAME SOURCES ... [LIBRARIES ...] [DEPENDS ...] [LABEL ...] [PROPERTIES ...])
# makes test_NAME, and a ctest test "NAME: CASE" of each test case in it.
function(moer_add_test name)
  cmake_parse_arguments(ARG "" "LABEL" "SOURCES;LIBRARIES;DEPENDS;PROPERTIES" ${ARGN})
  add_executable(test_${name} ${ARG_SOURCES})
  target_link_libraries(test_${name} PRIVATE moer_test_main ${ARG_LIBRARIES})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  if(ARG_DEPENDS)
    add_dependencies(test_${name} ${ARG_DEPENDS})
  endif()
  if(ARG_LABEL)
    list(APPEND ARG_PROPERTIES LABELS ${ARG_LABEL})
  endif()
  # A name that CMake mangles, as one with a semicolon, would select no case and pass.
  doctest_discover_tests(test_${name} TEST_PREFIX "${name}: " PROPERTIES ${ARG_PROPERTIES}
    TIMEOUT 900 SKIP_RETURN_CODE ${MOER_SKIP_STATUS} FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endfunction()

# Stands in for tests that could not be built.
function(moer_add_skipped_test name what reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "SKIPPED ${what}: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)
endfunction()

# tests/ mirrors the source folders.
file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list ${lists})
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
