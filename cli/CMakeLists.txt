find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(moer_cli
  bench_command.cpp
  command.cpp
  config_options.cpp
  conformance_command.cpp
  describe.cpp
  info_commands.cpp
  layer_input.cpp
  main.cpp
  random_input.cpp
  route_command.cpp
  show_routes.cpp
  tensors.cpp)
set_target_properties(moer_cli PROPERTIES OUTPUT_NAME moe-router)
target_link_libraries(moer_cli PRIVATE moe_router::host moer_checkpoint moer_conformance CLI11::CLI11
                      nlohmann_json::nlohmann_json)
# They run once and hold the heaviest headers, which take several times as long to optimize.
set_source_files_properties(main.cpp describe.cpp PROPERTIES COMPILE_OPTIONS -O0)
