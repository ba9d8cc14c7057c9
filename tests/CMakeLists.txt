find_package(doctest REQUIRED)

add_library(moer_test_main STATIC support/main.cpp)
target_link_libraries(moer_test_main PUBLIC doctest::doctest moe_router::plugin_api)
target_include_directories(moer_test_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(moer_test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
# Test code is not timed, and compiles in half the time unoptimized.
target_compile_options(moer_test_main PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-O0>)
set_source_files_properties(support/paths.cpp PROPERTIES COMPILE_DEFINITIONS
  "MOER_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";MOER_BUILD_DIR=\"${PROJECT_BINARY_DIR}\"")
target_sources(moer_test_main PRIVATE support/paths.cpp support/process.cpp)

# moer_add_test(NAME SOURCES ... [LIBRARIES ...] [DEPENDS ...] [LABELS ...]) makes test_NAME.
function(moer_add_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES;DEPENDS;LABELS" ${ARGN})
  add_executable(test_${name} ${ARG_SOURCES})
  target_link_libraries(test_${name} PRIVATE moer_test_main ${ARG_LIBRARIES})
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  if(ARG_DEPENDS)
    add_dependencies(test_${name} ${ARG_DEPENDS})
  endif()
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}" TIMEOUT 900)
endfunction()

# tests/ mirrors the source folders.
file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list ${lists})
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
