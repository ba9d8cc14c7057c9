# cmake -B build -DCMAKE_PREFIX_PATH=<where moe-router is installed> && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(moe_router_acme LANGUAGES CXX)

find_package(moe_router CONFIG REQUIRED)

# The host finds the backend by the name in libmoe_router_<name>.so.
add_library(moe_router_acme MODULE backend.cpp)
target_link_libraries(moe_router_acme PRIVATE moe_router::plugin_api)
target_compile_features(moe_router_acme PRIVATE cxx_std_20)
# A fused multiply-add that the source does not ask for would change the bits.
target_compile_options(moe_router_acme PRIVATE -ffp-contract=off)
# Without it, the library would export parts of the standard library too.
target_link_options(moe_router_acme PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugin.map)
