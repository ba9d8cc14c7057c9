find_package(Boost 1.74 REQUIRED CONFIG)

# The checks on a call's types and shapes. The Python binding runs them too, for a tracer.
add_library(moer_checks INTERFACE)
target_include_directories(moer_checks INTERFACE checks/include)

# Reading files, quoting and JSON. The tools link it too, and include nothing else from src/.
add_library(moer_text STATIC src/text/text.cpp)
target_include_directories(moer_text PUBLIC src)
target_link_libraries(moer_text PUBLIC moe_router::plugin_api fmt::fmt-header-only
                      nlohmann_json::nlohmann_json PRIVATE Boost::headers)

add_subdirectory(src/config)
add_subdirectory(src/model)

add_library(moer_host SHARED
  src/backend.cpp src/calls.cpp src/choose.cpp src/cores.cpp src/discovery.cpp src/gate.cpp src/list.cpp
  src/memory.cpp src/plugin.cpp src/pool.cpp src/regions.cpp src/router.cpp src/stacks.cpp)
add_library(moe_router::host ALIAS moer_host)
# Joining neighbouring loads of fields that were just stored one by one stalls each call.
set_source_files_properties(src/calls.cpp PROPERTIES COMPILE_OPTIONS -fno-tree-slp-vectorize)
target_include_directories(moer_host PRIVATE src PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(moer_host PRIVATE BOOST_DLL_USE_STD_FS MOER_VERSION="${PROJECT_VERSION}")
target_link_libraries(moer_host PUBLIC moe_router::plugin_api PRIVATE
  moer_checks moer_host_config moer_host_model moer_text
  Boost::headers fmt::fmt-header-only Threads::Threads ${CMAKE_DL_LIBS})

# nodelete: the pool's threads run this library's code, so dlclose must leave it mapped.
set(map ${CMAKE_CURRENT_SOURCE_DIR}/host.map)
target_link_options(moer_host PRIVATE LINKER:--version-script=${map} LINKER:-z,nodelete)
set_target_properties(moer_host PROPERTIES
  OUTPUT_NAME moe_router EXPORT_NAME host SOVERSION 1 LINK_DEPENDS ${map})
