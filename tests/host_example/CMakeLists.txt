moer_add_test(host_example SOURCES examples_test.cpp LIBRARIES moe_router::host
              DEPENDS moer_example_dlopen moer_example_serving moe_router_cpu_generic)
target_include_directories(test_host_example PRIVATE ${PROJECT_SOURCE_DIR}/host_example)
