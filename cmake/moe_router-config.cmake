# Defines moe_router::host, the library that engines link, and moe_router::plugin_api, the headers
# that backends include.
include(${CMAKE_CURRENT_LIST_DIR}/moe_router-targets.cmake)
