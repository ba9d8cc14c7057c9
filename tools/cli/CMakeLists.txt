find_package(CLI11 REQUIRED)
include(GNUInstallDirs)

add_executable(moer_cli
  bench_command.cpp
  command.cpp
  config_options.cpp
  conformance_command.cpp
  describe.cpp
  dispatch.cpp
  layer_input.cpp
  load_command.cpp
  main.cpp
  output.cpp
  paths_command.cpp
  random_experts.cpp
  random_input.cpp
  route_command.cpp
  show_routes.cpp
  tensors.cpp
  token_input.cpp)
set_target_properties(moer_cli PROPERTIES OUTPUT_NAME moe-router)
target_link_libraries(moer_cli PRIVATE moe_router::host moer_checkpoint moer_checks moer_conformance CLI11::CLI11
                      nlohmann_json::nlohmann_json)
file(RELATIVE_PATH to_include ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(RELATIVE_PATH to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_source_files_properties(paths_command.cpp PROPERTIES COMPILE_DEFINITIONS
  "MOER_BIN_TO_INCLUDE=\"${to_include}\";MOER_BIN_TO_LIB=\"${to_lib}\"")
# Only the loops that it times matter, and those are in the libraries.
target_compile_options(moer_cli PRIVATE $<$<CONFIG:Release>:-O1>)
# They run once and hold the heaviest headers, which take several times as long to optimize.
set_source_files_properties(main.cpp describe.cpp paths_command.cpp PROPERTIES COMPILE_OPTIONS -O0)
