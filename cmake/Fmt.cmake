# moer_fmt: fmt with no shared library to ship. Distributions have no static one, and header-only
# fmt doubles the compile time of each file, so its compiled part is built here once.
find_package(fmt REQUIRED)

if(fmt_VERSION MATCHES "^9\\.")
  add_library(moer_fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt.cpp)
  target_include_directories(moer_fmt SYSTEM PUBLIC
    $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
else()
  add_library(moer_fmt INTERFACE)
  target_link_libraries(moer_fmt INTERFACE fmt::fmt-header-only)
endif()
