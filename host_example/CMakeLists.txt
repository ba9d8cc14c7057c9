# It takes the host's headers, and links nothing of ours.
add_executable(moer_example_dlopen dlopen_engine.c)
target_include_directories(moer_example_dlopen PRIVATE
  $<TARGET_PROPERTY:moe_router::host,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(moer_example_dlopen PRIVATE ${CMAKE_DL_LIBS})

add_executable(moer_example_serving serving_loop.cpp)
target_link_libraries(moer_example_serving PRIVATE moe_router::host)

set_target_properties(moer_example_dlopen PROPERTIES OUTPUT_NAME dlopen_engine)
set_target_properties(moer_example_serving PROPERTIES OUTPUT_NAME serving_loop)
set_target_properties(moer_example_dlopen moer_example_serving PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
