# The gate that both CPU backends share.
add_library(moer_cpu_gate STATIC gate.cpp router.cpp schedule.cpp)
target_link_libraries(moer_cpu_gate PUBLIC moer_cpu_gemm moer_cpu_select)
