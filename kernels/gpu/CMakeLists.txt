# The kernels of the GPU backends. Each backend compiles them with its own block and compiler.
add_library(moer_simt INTERFACE)
target_include_directories(moer_simt INTERFACE ..)
target_link_libraries(moer_simt INTERFACE moe_router::plugin_api)
