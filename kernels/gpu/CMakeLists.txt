# The selection kernel of the GPU backends. Each compiles it with its own warp and compiler.
add_library(moer_simt INTERFACE)
target_include_directories(moer_simt INTERFACE ..)
target_link_libraries(moer_simt INTERFACE moe_router::plugin_api)
