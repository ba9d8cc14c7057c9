find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(moer_host_model OBJECT model.cpp)
target_include_directories(moer_host_model PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(moer_host_model PUBLIC moe_router::plugin_api
                      PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)
