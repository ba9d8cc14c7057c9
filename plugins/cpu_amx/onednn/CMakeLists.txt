# A private oneDNN in onednn/ beside the plugins: libmoednn.so is Intel's library as isolate.cmake
# leaves it, and libmoer_openmp.so stands in for its OpenMP.
set(folder ${MOER_PLUGIN_DIR}/onednn)
set(isolated ${folder}/libmoednn.so)
set(versions ${CMAKE_CURRENT_SOURCE_DIR}/serial_openmp.map)

add_library(moer_openmp SHARED serial_openmp.c)
target_link_options(moer_openmp PRIVATE LINKER:--version-script=${versions})
set_target_properties(moer_openmp PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder}
                      LINK_DEPENDS ${versions} C_VISIBILITY_PRESET default)

add_custom_command(OUTPUT ${isolated}
  COMMAND ${CMAKE_COMMAND} -DINPUT=${onednn_shared} -DOUTPUT=${isolated}
          -DOPENMP=$<TARGET_FILE_NAME:moer_openmp> -DNM=${CMAKE_NM} -DSTRIP=${CMAKE_STRIP}
          -DPATCHELF=${MOER_PATCHELF} -P ${CMAKE_CURRENT_SOURCE_DIR}/isolate.cmake
  DEPENDS isolate.cmake ${onednn_shared}
  COMMENT "Isolating oneDNN" VERBATIM)
add_custom_target(moer_onednn DEPENDS ${isolated})
add_dependencies(moer_onednn moer_openmp)

set(destination ${CMAKE_INSTALL_LIBDIR}/moe_router/onednn)
install(TARGETS moer_openmp LIBRARY DESTINATION ${destination} COMPONENT runtime)
install(FILES ${isolated} NOTICE ${onednn_prefix}/share/doc/onednn/LICENSE
        ${onednn_prefix}/share/doc/onednn/THIRD-PARTY-PROGRAMS
        DESTINATION ${destination} COMPONENT runtime)

# Intel's library as it came: the benchmark's peer, and an engine's own oneDNN in the tests.
add_library(moer_plain_onednn SHARED IMPORTED GLOBAL)
set_target_properties(moer_plain_onednn PROPERTIES IMPORTED_LOCATION ${onednn_shared}
                      INTERFACE_INCLUDE_DIRECTORIES ${onednn_prefix}/include)
