# Needs plugin_api alone, so that it builds for a GPU machine or a cross compiler without the host.
add_library(moer_reference STATIC
  call.cpp case.cpp compare.cpp generate.cpp memory.cpp plugin_target.cpp reference.cpp
  rounding.cpp settings.cpp tensor.cpp values.cpp)
target_link_libraries(moer_reference PUBLIC moe_router::plugin_api)
target_compile_features(moer_reference PUBLIC cxx_std_20)
target_compile_options(moer_reference PRIVATE -ffp-contract=off $<$<CONFIG:Release>:-O2>)
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
target_include_directories(moer_reference PUBLIC ${root})
