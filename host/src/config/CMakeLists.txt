find_package(fmt REQUIRED)

add_library(moer_text STATIC text.cpp)
target_include_directories(moer_text PUBLIC ..)
target_link_libraries(moer_text PUBLIC moe_router::plugin_api fmt::fmt-header-only)
