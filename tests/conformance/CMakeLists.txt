include(Variants.cmake)

moer_add_test(reference SOURCES accuracy_test.cpp compare_test.cpp reference_test.cpp
              LIBRARIES moer_harness)

if(TARGET moe_router_cpu_generic)
  moer_add_test(properties SOURCES properties_test.cpp LIBRARIES moer_conformance
                DEPENDS moe_router_cpu_generic)
  moer_add_test(conformance SOURCES suite_test.cpp
                DEPENDS moer_cli moer_variants moe_router_cpu_generic)
endif()
