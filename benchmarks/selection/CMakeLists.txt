
add_executable(bench_selection main.cpp caller.cpp inputs.cpp)
target_link_libraries(bench_selection PRIVATE moe_router::host moer_baseline moer_fmt)
add_dependencies(bench_selection moe_router_cpu_generic)
