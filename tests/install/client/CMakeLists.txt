# An engine's use of the installed package.
cmake_minimum_required(VERSION 3.22)
project(client LANGUAGES C)

find_package(moe_router 0.1 CONFIG REQUIRED)
add_executable(client ../../abi/client.c)
target_link_libraries(client PRIVATE moe_router::host)
