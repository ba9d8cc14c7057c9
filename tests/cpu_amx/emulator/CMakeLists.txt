# Preloaded into a process, it gives an AVX-512 CPU the AMX instructions. docs/gate.md has its use.
add_library(moer_amx_emulator MODULE dot_product.cpp preload.cpp tiles.cpp)
target_link_libraries(moer_amx_emulator PRIVATE moe_router::plugin_api ${CMAKE_DL_LIBS})
# It is loaded before a sanitizer's runtime, and so can't use it.
target_compile_options(moer_amx_emulator PRIVATE -O3 -fno-sanitize=all)
target_link_options(moer_amx_emulator PRIVATE -fno-sanitize=all)
set_target_properties(moer_amx_emulator PROPERTIES OUTPUT_NAME amx_emulator PREFIX ""
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
