# Builds only the binding, and takes the rest from a finished build: what scripts/python-env does.
set(MOER_BUILD_TREE "" CACHE PATH "A finished build of the whole project")
set(host_library ${MOER_BUILD_TREE}/lib/libmoe_router.so)
if(NOT EXISTS ${host_library})
  message(FATAL_ERROR "MOER_BUILD_TREE is '${MOER_BUILD_TREE}', wanted a finished build. "
                      "To build everything, install from the repository's root.")
endif()

cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH repository)
include(${repository}/cmake/Settings.cmake)

add_library(moe_router::host SHARED IMPORTED)
set_target_properties(moe_router::host PROPERTIES IMPORTED_LOCATION ${host_library}
  INTERFACE_INCLUDE_DIRECTORIES "${repository}/host/include;${repository}/plugin_api/include")

# That script installs only the component that is asked for.
install(SCRIPT ${MOER_BUILD_TREE}/cmake_install.cmake ALL_COMPONENTS)
