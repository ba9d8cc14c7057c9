add_library(moer_plugin_api INTERFACE)
add_library(moe_router::plugin_api ALIAS moer_plugin_api)
set_target_properties(moer_plugin_api PROPERTIES EXPORT_NAME plugin_api)
target_include_directories(moer_plugin_api INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
