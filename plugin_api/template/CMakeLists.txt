# cmake -B build -DCMAKE_PREFIX_PATH=<where moe-router is installed> && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(moe_router_template LANGUAGES C)

# The host finds the backend by this name, in libmoe_router_<name>.so.
set(name template)

find_package(moe_router CONFIG REQUIRED)

add_library(moe_router_${name} MODULE backend.c route.c)
target_compile_definitions(moe_router_${name} PRIVATE BACKEND_NAME="${name}")
target_link_libraries(moe_router_${name} PRIVATE moe_router::plugin_api m)
# Hidden visibility leaves moer_get_plugin as the one exported symbol.
set_target_properties(moe_router_${name} PROPERTIES C_STANDARD 99 C_VISIBILITY_PRESET hidden)
