# The baseline gets every advantage: this machine's instructions, and fast-math.
add_library(moer_baseline STATIC baseline.cpp)
target_link_libraries(moer_baseline PUBLIC moe_router::plugin_api)
target_include_directories(moer_baseline PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(moer_baseline PRIVATE -O3 -march=native -ffast-math -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(moer_baseline PRIVATE -mprefer-vector-width=512)
endif()

add_library(moer_limits MODULE limits.c)
target_compile_options(moer_limits PRIVATE -O2 -march=native -ffp-contract=fast)

add_subdirectory(selection)
add_subdirectory(gate)
