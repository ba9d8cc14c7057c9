# The gate that both CPU backends share.
add_library(moer_cpu_gate STATIC choose.cpp gate.cpp packed_weight.cpp router.cpp schedule.cpp)
target_link_libraries(moer_cpu_gate PUBLIC moer_cpu_select)
moer_add_per_isa_sources(moer_cpu_gate kernel.cpp)
