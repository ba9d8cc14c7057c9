add_library(moer_cpu_gemm STATIC choose.cpp packed_weight.cpp)
target_link_libraries(moer_cpu_gemm PUBLIC moer_simd)
moer_add_per_isa_sources(moer_cpu_gemm kernel.cpp)
