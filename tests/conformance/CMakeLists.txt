include(Variants.cmake)

moer_add_test(reference SOURCES accuracy_test.cpp compare_test.cpp dispatch_test.cpp
              experts_test.cpp generate_test.cpp reference_test.cpp LIBRARIES moer_harness)

if(TARGET moe_router_cpu_generic)
  moer_add_test(properties SOURCES properties_test.cpp LIBRARIES moer_conformance
                DEPENDS moe_router_cpu_generic)
  moer_add_test(conformance SOURCES suite_test.cpp
                DEPENDS moer_cli moer_variants moer_cpu_plugins)
  target_compile_definitions(test_conformance PRIVATE
    MOER_HAS_CPU_AMX=$<TARGET_EXISTS:moe_router_cpu_amx>)
endif()
