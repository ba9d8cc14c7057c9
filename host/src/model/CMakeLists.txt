find_package(nlohmann_json REQUIRED)

add_library(moer_host_model OBJECT families.cpp keys.cpp layers.cpp model.cpp rule.cpp)
target_link_libraries(moer_host_model PUBLIC moer_text PRIVATE nlohmann_json::nlohmann_json)
