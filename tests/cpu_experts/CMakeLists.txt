add_library(moer_experts_layers STATIC layers.cpp)
target_link_libraries(moer_experts_layers PUBLIC moer_gate_checks)

if(TARGET moe_router_cpu_generic)
  moer_add_test(cpu_experts SOURCES experts_test.cpp LIBRARIES moer_experts_layers
                DEPENDS moe_router_cpu_generic)
endif()
