# The harness needs plugin_api alone, so that it builds for a GPU machine or with a cross compiler.
#   cases/      what a call passes: tensors, and seeded settings and values
#   reference/  the right outputs, written plainly
#   judge/      whether a backend's outputs are right
#   driver/     puts a case in a backend's memory, calls it and times it
add_library(moer_harness STATIC
  cases/case.cpp cases/dispatch.cpp cases/draw.cpp cases/experts.cpp cases/generate.cpp
  cases/projection.cpp cases/settings.cpp cases/tensor.cpp cases/typical.cpp cases/values.cpp
  reference/dispatch.cpp reference/experts.cpp reference/gate.cpp reference/route.cpp
  judge/compare.cpp judge/difference.cpp judge/rounding.cpp judge/tolerant.cpp
  driver/call.cpp driver/memory.cpp driver/plugin_target.cpp driver/rotation.cpp driver/timing.cpp)
target_link_libraries(moer_harness PUBLIC moe_router::plugin_api)
target_include_directories(moer_harness PUBLIC .)
target_compile_features(moer_harness PUBLIC cxx_std_20)
target_compile_options(moer_harness PRIVATE -ffp-contract=off $<$<CONFIG:Release>:-O2>)

if(TARGET moe_router::host)
  add_subdirectory(suite)
endif()
