if(NOT TARGET moe_router_cpu_amx)
  moer_add_skipped_test(cpu_amx cpu_amx "it was not built")
  return()
endif()

add_subdirectory(emulator)

add_library(moer_test_decoy_onednn SHARED decoy_onednn.cpp)
set_target_properties(moer_test_decoy_onednn PROPERTIES OUTPUT_NAME dnnl SOVERSION 3
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                      CXX_VISIBILITY_PRESET default)

moer_add_test(cpu_amx SOURCES amx_test.cpp emulator_test.cpp emulator/dot_product.cpp
              environment.cpp experts_test.cpp process_test.cpp
              LIBRARIES moer_experts_layers
              DEPENDS moer_cpu_plugins moer_amx_emulator moer_test_decoy_onednn)
target_compile_definitions(test_cpu_amx PRIVATE
  MOER_AMX_EMULATOR="$<TARGET_FILE:moer_amx_emulator>"
  MOER_DECOY_ONEDNN="$<TARGET_FILE:moer_test_decoy_onednn>")
if(TARGET moer_plain_onednn)
  target_compile_definitions(test_cpu_amx PRIVATE
    MOER_PLAIN_ONEDNN="$<TARGET_FILE:moer_plain_onednn>")
endif()
