# The install tree. It can be moved, since every path in it is relative to the file that holds it.
# The `runtime` component is what runs; `development` is what builds against it.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moe_router)
set(data_dir ${CMAKE_INSTALL_DATADIR}/moe_router)

if(TARGET moer_cli)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(moer_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS moer_cli RUNTIME COMPONENT runtime)
endif()
install(TARGETS moer_host moer_plugin_api EXPORT moe_router
        LIBRARY COMPONENT runtime NAMELINK_COMPONENT development)
install(DIRECTORY configs DESTINATION ${data_dir} COMPONENT runtime)

install(DIRECTORY plugin_api/include/ host/include/ TYPE INCLUDE COMPONENT development)
install(DIRECTORY plugin_api/template plugin_api/device_template DESTINATION ${data_dir}
        COMPONENT development PATTERN build EXCLUDE)
install(FILES LICENSE TYPE DOC COMPONENT development)
install(DIRECTORY docs/ TYPE DOC COMPONENT development)

install(EXPORT moe_router NAMESPACE moe_router:: FILE moe_router-targets.cmake
        DESTINATION ${package_dir} COMPONENT development)
write_basic_package_version_file(moe_router-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/moe_router-config.cmake ${PROJECT_BINARY_DIR}/moe_router-config-version.cmake
        DESTINATION ${package_dir} COMPONENT development)

set(pkgconfig_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH pkgconfig_to_include ${pkgconfig_dir} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
if(SKBUILD) # the loader doesn't search a wheel's folder
  set(pkgconfig_rpath " -Wl,-rpath,\${libdir}")
endif()
configure_file(cmake/moe_router.pc.in moe_router.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/moe_router.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT development)
