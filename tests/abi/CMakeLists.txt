if(NOT TARGET moe_router_cpu_generic)
  return()
endif()

set(template ${PROJECT_SOURCE_DIR}/plugin_api/template)
add_custom_target(moer_released)

function(moer_add_released_plugin name backend)
  add_library(${name}_plugin MODULE ${backend} ${template}/route.c)
  target_include_directories(${name}_plugin PRIVATE ${template} ${ARGN})
  target_compile_definitions(${name}_plugin PRIVATE BACKEND_NAME="${name}")
  target_link_libraries(${name}_plugin PRIVATE m)
  set_target_properties(${name}_plugin PROPERTIES OUTPUT_NAME moe_router_${name}
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_dependencies(moer_released ${name}_plugin)
endfunction()

# A client, a plugin and a stand-in for the host, which see only the headers as they were released.
foreach(minor 0 1)
  set(frozen ${CMAKE_CURRENT_SOURCE_DIR}/frozen/1.${minor})
  moer_add_released_plugin(frozen_${minor} ${frozen}/template/backend.c ${frozen})
  foreach(program client released_host)
    add_executable(${program}_${minor} ${program}.c)
    target_include_directories(${program}_${minor} PRIVATE ${frozen})
    set_target_properties(${program}_${minor} PROPERTIES BUILD_RPATH ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
                          RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
    add_dependencies(moer_released ${program}_${minor})
  endforeach()
  target_link_libraries(client_${minor} PRIVATE $<TARGET_LINKER_FILE:moer_host>)
  add_dependencies(client_${minor} moer_host)
  target_link_libraries(released_host_${minor} PRIVATE ${CMAKE_DL_LIBS})
  target_compile_definitions(released_host_${minor} PRIVATE _DEFAULT_SOURCE)
endforeach()

# The first release's template, rebuilt on today's headers.
moer_add_released_plugin(rebuilt frozen/1.0/template/backend.c ${PROJECT_SOURCE_DIR}/plugin_api/include)

moer_add_test(abi SOURCES abi_test.cpp additions_test.cpp layout_test.cpp LIBRARIES moer_host_fixture
              DEPENDS moer_released moer_cli moer_cpu_plugins)
target_compile_definitions(test_abi PRIVATE MOER_CC="${CMAKE_C_COMPILER}")
