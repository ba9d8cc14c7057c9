# The experts that both CPU backends share.
add_library(moer_cpu_experts STATIC experts.cpp layout.cpp wave.cpp)
target_link_libraries(moer_cpu_experts PUBLIC moer_cpu_dispatch moer_cpu_gemm)
moer_add_per_isa_sources(moer_cpu_experts epilogue.cpp)
