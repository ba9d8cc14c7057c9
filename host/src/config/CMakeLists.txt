file(GLOB shipped CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/configs/*/*.yaml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shipped})
set(rows "")
foreach(file ${shipped})
  cmake_path(GET file STEM LAST_ONLY name)
  file(READ ${file} yaml)
  string(APPEND rows "\n{\"${name}\", R\"yaml(${yaml})yaml\"},")
endforeach()
configure_file(shipped.cpp.in shipped.cpp @ONLY)

add_library(moer_host_config OBJECT config.cpp routing_table.cpp scalars.cpp
            settings.cpp unknown_key.cpp uses.cpp yaml.cpp
            ${CMAKE_CURRENT_BINARY_DIR}/shipped.cpp)
target_include_directories(moer_host_config PUBLIC ../../include PRIVATE ..)
target_link_libraries(moer_host_config PUBLIC moer_checks moer_text yaml-cpp::yaml-cpp)
