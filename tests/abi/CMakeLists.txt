if(NOT TARGET moe_router_cpu_generic)
  return()
endif()

# A client and a plugin that see only the headers as they were released.
set(frozen ${CMAKE_CURRENT_SOURCE_DIR}/frozen/1.0)
set(template ${PROJECT_SOURCE_DIR}/plugin_api/template)

add_executable(frozen_client client.c)
target_include_directories(frozen_client PRIVATE ${frozen})
target_link_libraries(frozen_client PRIVATE $<TARGET_LINKER_FILE:moer_host>)
add_dependencies(frozen_client moer_host)
set_target_properties(frozen_client PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                      BUILD_RPATH ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})

# The released template as it was built then, and rebuilt on today's headers.
foreach(name frozen rebuilt)
  add_library(${name}_plugin MODULE ${frozen}/template/backend.c ${template}/route.c)
  target_include_directories(${name}_plugin PRIVATE ${template})
  target_compile_definitions(${name}_plugin PRIVATE BACKEND_NAME="${name}")
  target_link_libraries(${name}_plugin PRIVATE m)
  set_target_properties(${name}_plugin PROPERTIES OUTPUT_NAME moe_router_${name}
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()
target_include_directories(frozen_plugin PRIVATE ${frozen})
target_link_libraries(rebuilt_plugin PRIVATE moe_router::plugin_api)

moer_add_test(abi SOURCES abi_test.cpp additions_test.cpp layout_test.cpp LIBRARIES moer_host_fixture
              DEPENDS frozen_client frozen_plugin rebuilt_plugin moer_cli moe_router_cpu_generic)
target_compile_definitions(test_abi PRIVATE MOER_CC="${CMAKE_C_COMPILER}")
