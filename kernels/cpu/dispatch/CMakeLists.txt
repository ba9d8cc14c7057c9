add_library(moer_cpu_dispatch STATIC dispatcher.cpp plan.cpp)
target_link_libraries(moer_cpu_dispatch PUBLIC moer_simd)
moer_add_per_isa_sources(moer_cpu_dispatch kernel.cpp)
