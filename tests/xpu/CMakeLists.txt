moer_add_test(xpu_numbering SOURCES numbering_test.cpp)
target_include_directories(test_xpu_numbering PRIVATE ${PROJECT_SOURCE_DIR}/plugins)

if(NOT TARGET moe_router_xpu)
  moer_add_skipped_test(xpu "the xpu plugin"
                        "it was not built; run eval \"$(scripts/xpu-env)\" first")
  return()
endif()

set(caller ${CMAKE_CURRENT_BINARY_DIR}/libsycl_caller.so)
moer_build_sycl(moer_sycl_caller ${caller} SOURCE caller.cpp LIBRARY moer_plugin_api
                LINK -shared -Wl,-soname,libsycl_caller.so)
moer_add_test(xpu SOURCES xpu_test.cpp LIBRARIES moer_simt_cases ${caller}
              DEPENDS moe_router_xpu moer_sycl_caller)
# The linker need not find the SYCL runtime, which the caller's own run path names.
target_link_options(test_xpu PRIVATE LINKER:--allow-shlib-undefined)
target_compile_definitions(test_xpu PRIVATE
  MOER_XPU_PLUGIN="${MOER_PLUGIN_DIR}/libmoe_router_xpu.so")
