include(Cases.cmake)

find_package(Boost REQUIRED COMPONENTS context)
add_library(moer_stand_in STATIC stand_in.cpp threads.cpp)
target_include_directories(moer_stand_in PUBLIC ..)
target_link_libraries(moer_stand_in PUBLIC moer_simt PRIVATE Boost::context)
# ThreadSanitizer cannot follow the fibers, which all share one thread.
target_compile_options(moer_stand_in PRIVATE -O1 -fno-sanitize=thread)

moer_add_plugin_library(moer_stand_in_plugin stand_in ${CMAKE_CURRENT_BINARY_DIR}
                        stand_in_plugin.cpp)
target_link_libraries(moer_stand_in_plugin PRIVATE moer_stand_in)

moer_add_test(simt SOURCES dispatch_test.cpp gate_test.cpp select_test.cpp stand_in_test.cpp
              LIBRARIES moer_simt_cases moer_stand_in DEPENDS moer_stand_in_plugin)
target_compile_definitions(test_simt PRIVATE
  MOER_STAND_IN_PLUGIN="$<TARGET_FILE:moer_stand_in_plugin>")
