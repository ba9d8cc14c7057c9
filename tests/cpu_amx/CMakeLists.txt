if(NOT TARGET moe_router_cpu_amx)
  moer_add_skipped_test(cpu_amx cpu_amx "it was not built")
  return()
endif()

set(folder ${CMAKE_CURRENT_BINARY_DIR}/plugins)
moer_add_plugin_library(moer_test_any_cpu any_cpu ${folder} any_cpu_plugin.cpp)
target_link_libraries(moer_test_any_cpu PRIVATE moer_cpu_amx)
file(MAKE_DIRECTORY ${folder})
file(CREATE_LINK ${MOER_PLUGIN_DIR}/onednn ${folder}/onednn SYMBOLIC)

add_library(moer_test_decoy_onednn SHARED decoy_onednn.cpp)
set_target_properties(moer_test_decoy_onednn PROPERTIES OUTPUT_NAME dnnl SOVERSION 3
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                      CXX_VISIBILITY_PRESET default)

moer_add_test(cpu_amx SOURCES amx_test.cpp LIBRARIES moer_gate_checks
              DEPENDS moe_router_cpu_amx moer_test_any_cpu moer_test_decoy_onednn)
target_compile_definitions(test_cpu_amx PRIVATE
  MOER_ANY_CPU_PLUGIN="$<TARGET_FILE:moer_test_any_cpu>"
  MOER_DECOY_ONEDNN="$<TARGET_FILE:moer_test_decoy_onednn>"
  MOER_PLAIN_ONEDNN="$<TARGET_FILE:moer_plain_onednn>")
