# Highway's headers are enough: each instruction set is a static target of its own, and isa.cpp
# chooses among them, so no plugin links libhwy.
find_path(MOER_HIGHWAY_INCLUDE_DIR hwy/highway.h REQUIRED)

# Compiles SOURCES once per instruction set into `target`. They include cpu/lanes.hpp.
function(moer_add_per_isa_sources target)
  set(isas scalar=HWY_SCALAR)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND isas sse4=HWY_SSE4 avx2=HWY_AVX2 avx512=HWY_AVX3)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    list(APPEND isas neon=0)
  endif()
  foreach(entry ${isas})
    string(REPLACE "=" ";" entry ${entry})
    list(GET entry 0 isa)
    list(GET entry 1 highway_target)
    add_library(${target}_${isa} OBJECT ${ARGN})
    target_link_libraries(${target}_${isa} PRIVATE moer_simd_headers)
    target_compile_definitions(${target}_${isa} PRIVATE MOER_ISA=${isa})
    if(isa STREQUAL "scalar")
      target_compile_definitions(${target}_${isa} PRIVATE HWY_COMPILE_ONLY_SCALAR)
    else()
      target_compile_definitions(${target}_${isa} PRIVATE HWY_COMPILE_ONLY_STATIC)
    endif()
    # Highway then uses target attributes. A -march flag would leak into merged inline functions.
    if(highway_target MATCHES "SSE|AVX")
      target_compile_definitions(${target}_${isa} PRIVATE HWY_BASELINE_TARGETS=${highway_target})
    elseif(isa STREQUAL "neon")  # SVE's vectors have no size, and can't be held in arrays
      target_compile_definitions(${target}_${isa} PRIVATE
        "HWY_DISABLED_TARGETS=(HWY_SVE+HWY_SVE2+HWY_SVE_256+HWY_SVE2_128)")
    endif()
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()

add_library(moer_simd_headers INTERFACE)
target_link_libraries(moer_simd_headers INTERFACE moe_router::plugin_api)
target_include_directories(moer_simd_headers INTERFACE ..)
target_include_directories(moer_simd_headers SYSTEM INTERFACE ${MOER_HIGHWAY_INCLUDE_DIR})
target_compile_definitions(moer_simd_headers INTERFACE HWY_DISABLE_PCLMUL_AES)

add_library(moer_simd STATIC highway_abort.cpp isa.cpp)
target_link_libraries(moer_simd PUBLIC moer_simd_headers)

# All that the two CPU backends share.
add_library(moer_cpu STATIC dispatch/dispatcher.cpp dispatch/plan.cpp experts/experts.cpp
  experts/layout.cpp experts/wave.cpp gate/gate.cpp gate/router.cpp gate/schedule.cpp
  gemm/choose.cpp gemm/packed_weight.cpp select/place.cpp select/plan.cpp select/selector.cpp)
target_link_libraries(moer_cpu PUBLIC moer_simd)
moer_add_per_isa_sources(moer_cpu dispatch/kernel.cpp experts/epilogue.cpp gemm/kernel.cpp
                         select/kernel.cpp)
# The kernel says itself what to unroll and vectorize; -O3's guesses are slower, and slow to build.
# Its loops are short, and up to a tenth slower where one starts late in a fetch block.
set_source_files_properties(select/kernel.cpp PROPERTIES
                            COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2;-falign-loops=32>")
