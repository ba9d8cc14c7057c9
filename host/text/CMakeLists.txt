find_package(nlohmann_json REQUIRED)

add_library(moer_text STATIC src/json.cpp src/text.cpp src/unicode.cpp)
target_include_directories(moer_text PUBLIC include)
target_link_libraries(moer_text PUBLIC moe_router::plugin_api moer_fmt nlohmann_json::nlohmann_json)
