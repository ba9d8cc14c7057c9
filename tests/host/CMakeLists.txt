# Real libraries, each with one quirk, in build/tests/host_plugins/.
function(moer_add_fake name device quirk)
  moer_add_plugin_library(moer_fake_${name} ${name} ${PROJECT_BINARY_DIR}/tests/host_plugins
                          fake_plugin.c)
  target_compile_definitions(moer_fake_${name} PRIVATE NAME="${name}" DEVICE="${device}" ${quirk})
  add_dependencies(moer_fakes moer_fake_${name})
endfunction()

add_custom_target(moer_fakes)
moer_add_fake(plain cpu PLAIN)
moer_add_fake(acme acme DEVICE_MEMORY)
moer_add_fake(cuda cuda ABORT_AT_LOAD)
moer_add_fake(xpu xpu ABORT_AT_LOAD)
foreach(quirk OTHER_ABI NO_ENTRY UNDEFINED_SYMBOL NO_TABLE NO_ROUTE TINY_TABLE SHORT_TABLE
              LONG_TABLE CANNOT_RUN)
  string(TOLOWER ${quirk} name)
  moer_add_fake(${name} cpu ${quirk})
endforeach()

add_library(moer_host_fixture STATIC fixture.cpp stage.cpp)
target_link_libraries(moer_host_fixture PUBLIC moer_test_main moer_conformance Threads::Threads)
add_dependencies(moer_host_fixture moe_router_cpu_generic)

# The pool is hidden in the host library, so its own tests compile it again.
set(source ${PROJECT_SOURCE_DIR}/host/src)
add_library(moer_pool_for_tests STATIC ${source}/pool.cpp ${source}/cores.cpp)
target_include_directories(moer_pool_for_tests PUBLIC ${source})
target_link_libraries(moer_pool_for_tests PUBLIC moe_router::plugin_api)

moer_add_test(host SOURCES loading_test.cpp call_test.cpp dispatch_test.cpp experts_test.cpp
              rules_test.cpp pool_test.cpp process_test.cpp
              LIBRARIES moer_host_fixture moer_pool_for_tests moer_harness ${CMAKE_DL_LIBS}
              DEPENDS moer_fakes variant_plain_experts)
moer_add_test(host_allocation SOURCES allocation_test.cpp LIBRARIES moer_host_fixture)
moer_add_test(host_threads SOURCES threads_test.cpp LIBRARIES moer_host_fixture moer_pool_for_tests
              LABEL threads)
moer_add_test(host_slow SOURCES slow_test.cpp LIBRARIES moer_host_fixture LABEL slow)
if(MOER_SANITIZE)
  target_compile_definitions(moer_host_fixture PUBLIC MOER_SANITIZED)
endif()
