moer_add_test(config SOURCES config_test.cpp saved_forms_test.cpp
              LIBRARIES moe_router::host nlohmann_json::nlohmann_json)
