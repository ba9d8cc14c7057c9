add_executable(bench_selection main.cpp caller.cpp inputs.cpp peer.cpp)
target_link_libraries(bench_selection PRIVATE moer_conformance moer_baseline moer_text ${CMAKE_DL_LIBS})
add_dependencies(bench_selection moe_router_cpu_generic)
