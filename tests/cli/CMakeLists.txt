moer_add_test(command SOURCES cases_test.cpp command_test.cpp load_test.cpp
              LIBRARIES moer_checkpoint nlohmann_json::nlohmann_json
              DEPENDS moer_cli moe_router_cpu_generic moer_stand_in_plugin)
target_compile_definitions(test_command PRIVATE MOER_HAS_XPU=$<TARGET_EXISTS:moe_router_xpu>)
if(TARGET moe_router_xpu)
  add_dependencies(test_command moe_router_xpu)
endif()
