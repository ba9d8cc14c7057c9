add_library(moer_cpu_select STATIC place.cpp plan.cpp selector.cpp)
target_link_libraries(moer_cpu_select PUBLIC moer_simd)
moer_add_per_isa_sources(moer_cpu_select kernel.cpp)
# The kernel says itself what to unroll and vectorize; -O3's guesses are slower, and slow to build.
# Its loops are short, and up to a tenth slower where one starts late in a fetch block.
set_source_files_properties(kernel.cpp PROPERTIES
                            COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2;-falign-loops=32>")
