if(TARGET moe_router_cpu_generic)
  add_library(moer_cheap_score_error STATIC)
  target_link_libraries(moer_cheap_score_error PUBLIC moer_simd)
  moer_add_per_isa_sources(moer_cheap_score_error cheap_score_error.cpp)

  moer_add_test(cpu_select SOURCES select_test.cpp
                LIBRARIES moer_simd moer_conformance Threads::Threads DEPENDS moe_router_cpu_generic)
  moer_add_test(cheap_scores SOURCES cheap_score_test.cpp LIBRARIES moer_cheap_score_error LABEL slow)
endif()
