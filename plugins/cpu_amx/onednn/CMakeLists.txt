# A private oneDNN in onednn/ beside the plugins: libmoednn.so is Intel's library as isolate.cpp
# leaves it, and libmoer_onednn.so, which the plugin opens, loads it and stands in for OpenMP.
set(folder ${MOER_PLUGIN_DIR}/onednn)
set(isolated ${folder}/libmoednn.so)

add_executable(moer_isolate_onednn isolate.cpp)
set_target_properties(moer_isolate_onednn PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_custom_command(OUTPUT ${isolated}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${folder}
  COMMAND ${CMAKE_STRIP} -o stripped.so ${onednn_prefix}/lib/libdnnl.so.3
  COMMAND moer_isolate_onednn stripped.so ${isolated}
  COMMAND ${CMAKE_COMMAND} -E rm stripped.so
  DEPENDS moer_isolate_onednn ${onednn_prefix}/lib/libdnnl.so.3
  COMMENT "Isolating oneDNN" VERBATIM)

add_library(moer_onednn MODULE serial_openmp.c ${isolated})
target_link_options(moer_onednn PRIVATE LINKER:--push-state,--no-as-needed,${isolated},--pop-state)
set_target_properties(moer_onednn PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${folder} LINK_DEPENDS ${isolated}
                      C_VISIBILITY_PRESET default
                      BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)

set(destination ${CMAKE_INSTALL_LIBDIR}/moe_router/onednn)
install(TARGETS moer_onednn LIBRARY DESTINATION ${destination} COMPONENT runtime)
install(FILES ${isolated} NOTICE ${onednn_prefix}/share/doc/onednn/LICENSE
        ${onednn_prefix}/share/doc/onednn/THIRD-PARTY-PROGRAMS
        DESTINATION ${destination} COMPONENT runtime)

# Intel's library as it came: the benchmark's peer, and an engine's own oneDNN in the tests.
add_library(moer_plain_onednn SHARED IMPORTED GLOBAL)
set_target_properties(moer_plain_onednn PROPERTIES
                      IMPORTED_LOCATION ${onednn_prefix}/lib/libdnnl.so.3
                      INTERFACE_INCLUDE_DIRECTORIES ${onednn_prefix}/include)
