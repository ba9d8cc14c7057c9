moer_add_test(model SOURCES config_json_test.cpp families_test.cpp layer_test.cpp
              LIBRARIES moe_router::host moer_checkpoint nlohmann_json::nlohmann_json
              DEPENDS moer_cli moe_router_cpu_generic)
