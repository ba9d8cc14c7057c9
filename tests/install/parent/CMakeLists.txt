# An engine that builds moe-router, from the folder SOURCE, as a part of itself.
cmake_minimum_required(VERSION 3.22)
project(parent LANGUAGES C)

# Neither may move or rename a plugin.
set(CMAKE_RELEASE_POSTFIX -release)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE ${PROJECT_BINARY_DIR}/libraries)

if(WAY STREQUAL "FetchContent")
  include(FetchContent)
  FetchContent_Declare(moe_router SOURCE_DIR ${SOURCE} BINARY_DIR ${PROJECT_BINARY_DIR}/moe_router)
  FetchContent_MakeAvailable(moe_router)
else()
  add_subdirectory(${SOURCE} moe_router)
endif()

add_executable(client ../../abi/client.c)
target_link_libraries(client PRIVATE moe_router::host)
install(TARGETS client)
