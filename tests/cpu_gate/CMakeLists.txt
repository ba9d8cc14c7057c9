# These tests drive plugins without the host, so that they also build with a cross compiler.
add_library(moer_gate_checks STATIC checks.cpp)
target_link_libraries(moer_gate_checks PUBLIC moer_test_main moer_harness Threads::Threads
                      ${CMAKE_DL_LIBS})

if(TARGET moe_router_cpu_generic)
  moer_add_test(cpu_gate SOURCES gate_test.cpp LIBRARIES moer_gate_checks
                DEPENDS moe_router_cpu_generic)
endif()
