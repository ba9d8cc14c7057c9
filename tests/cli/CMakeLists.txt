find_package(nlohmann_json REQUIRED)

moer_add_test(command SOURCES cases_test.cpp command_test.cpp
              LIBRARIES moer_checkpoint nlohmann_json::nlohmann_json
              DEPENDS moer_cli moe_router_cpu_generic)
