# Puts a shared yaml-cpp beside the host library, so that the wheel needs none on the system.
set(yaml yaml-cpp::yaml-cpp)
get_target_property(kind ${yaml} TYPE)
if(kind STREQUAL "SHARED_LIBRARY")
  set_target_properties(moer_host PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(FILES $<TARGET_FILE:${yaml}> RENAME $<TARGET_SONAME_FILE_NAME:${yaml}>
          DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT python)
  install(FILES /usr/share/doc/libyaml-cpp-dev/copyright RENAME yaml-cpp.LICENSE
          DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT python OPTIONAL)
endif()
