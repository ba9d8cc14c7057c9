# Says why a plugin can't be built. The caller then returns.
function(moer_plugin_missing name reason)
  string(TOUPPER MOER_${name} option)
  if(${option} STREQUAL "ON")
    message(FATAL_ERROR "${option} is ON, but ${reason}")
  endif()
  set(notice "Leaving out the ${name} plugin: ${reason}")
  message(STATUS "${notice}")
  if(SKBUILD AND name STREQUAL "cuda")
    # pip and uv hide the output of a build that succeeds, but leave it the terminal.
    execute_process(COMMAND sh -c "printf '\\nmoe-router: %s\\n' \"$0\" >/dev/tty" "${notice}"
                    ERROR_QUIET)
  endif()
endfunction()

# A library libmoe_router_<name>.so in `directory` that exports the plugin symbol alone.
function(moer_add_plugin_library target name directory)
  set(map ${PROJECT_SOURCE_DIR}/plugin_api/plugin.map)
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE moe_router::plugin_api)
  target_link_options(${target} PRIVATE LINKER:--version-script=${map})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME moe_router_${name}
                        LIBRARY_OUTPUT_DIRECTORY ${directory} LINK_DEPENDS ${map})
endfunction()

# A shipped plugin, as the target moe_router_<name>.
function(moer_add_plugin name)
  moer_add_plugin_library(moe_router_${name} ${name} ${MOER_PLUGIN_DIR} ${ARGN})
  install(TARGETS moe_router_${name} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/moe_router)
endfunction()
