set(MOER_ONEDNN_DIR "" CACHE PATH "Where Intel's onednn-cpu-gomp and its headers are installed")

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" OR CMAKE_CROSSCOMPILING)
  moer_plugin_missing(cpu_amx "it is built only on x86-64")
  return()
endif()

# The system's own oneDNN is never taken: Debian's links libOpenCL.
set(onednn_prefix ${MOER_CACHE_DIR}/onednn)
if(MOER_ONEDNN_DIR)
  set(onednn_prefix ${MOER_ONEDNN_DIR})
elseif(SKBUILD)
  # It is a build requirement, installed three folders above its package's record.
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; print(m.distribution('onednn-cpu-gomp').locate_file('../../..'))"
    OUTPUT_VARIABLE installed OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(installed)
    file(REAL_PATH ${installed} onednn_prefix)
  endif()
endif()
if(NOT EXISTS ${onednn_prefix}/lib/libdnnl.so.3
   OR NOT EXISTS ${onednn_prefix}/include/oneapi/dnnl/dnnl.h)
  if(MOER_ONEDNN_DIR)
    message(FATAL_ERROR "MOER_ONEDNN_DIR is ${MOER_ONEDNN_DIR}, which lacks lib/libdnnl.so.3 or "
                        "include/oneapi/dnnl/dnnl.h")
  endif()
  moer_plugin_missing(cpu_amx "oneDNN is not in ${onednn_prefix}; scripts/onednn-env fetches it")
  return()
endif()
add_subdirectory(onednn)

add_library(moer_cpu_amx STATIC backend.cpp matmul.cpp matmul_gate.cpp onednn.cpp)
target_link_libraries(moer_cpu_amx PUBLIC moer_cpu_dispatch moer_cpu_gate ${CMAKE_DL_LIBS})
target_include_directories(moer_cpu_amx PUBLIC ..)
target_include_directories(moer_cpu_amx SYSTEM PUBLIC ${onednn_prefix}/include)
add_dependencies(moer_cpu_amx moer_onednn)

moer_add_plugin(cpu_amx plugin.cpp)
target_link_libraries(moe_router_cpu_amx PRIVATE moer_cpu_amx)
