set(MOER_ONEDNN_DIR "" CACHE PATH
    "Where oneDNN 3 is installed: Intel's onednn-cpu-gomp, or a static and sequential build")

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
set(onednn_config ${onednn_prefix}/include/oneapi/dnnl/dnnl_config.h)
set(onednn_shared ${onednn_prefix}/lib/libdnnl.so.3)
find_file(onednn_static libdnnl.a PATHS ${onednn_prefix}
          PATH_SUFFIXES lib lib64 lib/${CMAKE_LIBRARY_ARCHITECTURE} NO_DEFAULT_PATH NO_CACHE)
if(NOT EXISTS ${onednn_config} OR NOT (onednn_static OR EXISTS ${onednn_shared}))
  if(MOER_ONEDNN_DIR)
    message(FATAL_ERROR "MOER_ONEDNN_DIR is ${MOER_ONEDNN_DIR}, wanted include/oneapi/dnnl there, "
                        "and lib/libdnnl.so.3 or lib/libdnnl.a")
  endif()
  moer_plugin_missing(cpu_amx "oneDNN is not in ${onednn_prefix}; scripts/onednn-env fetches it")
  return()
endif()

if(onednn_static)
  file(STRINGS ${onednn_config} runtimes REGEX "^#define DNNL_[CG]PU_RUNTIME ")
  if(NOT runtimes MATCHES "CPU_RUNTIME DNNL_RUNTIME_SEQ.*GPU_RUNTIME DNNL_RUNTIME_NONE")
    message(FATAL_ERROR "${onednn_static} was built with '${runtimes}', wanted "
                        "-DONEDNN_CPU_RUNTIME=SEQ and -DONEDNN_GPU_RUNTIME=NONE")
  endif()
else()
  find_program(MOER_PATCHELF patchelf HINTS ${onednn_prefix}/bin)
  if(MOER_PATCHELF)
    execute_process(COMMAND ${MOER_PATCHELF} --help OUTPUT_VARIABLE help ERROR_VARIABLE help)
  endif()
  if(NOT help MATCHES --rename-dynamic-symbols)
    unset(MOER_PATCHELF CACHE)
    moer_plugin_missing(cpu_amx "it needs patchelf 0.18 or later; scripts/onednn-env fetches it")
    return()
  endif()
endif()

moer_add_plugin(cpu_amx backend.cpp machine.cpp matmul.cpp onednn.cpp prepared_gate.cpp
                panel_chunk.cpp tile_gate.cpp tiles.cpp)
target_link_libraries(moe_router_cpu_amx PRIVATE moer_cpu ${CMAKE_DL_LIBS})
target_include_directories(moe_router_cpu_amx PRIVATE ..)
target_include_directories(moe_router_cpu_amx SYSTEM PRIVATE ${onednn_prefix}/include)

if(onednn_static)
  # The plugin exports one symbol, so a linked oneDNN is private already.
  target_compile_definitions(moe_router_cpu_amx PRIVATE MOER_STATIC_ONEDNN)
  target_link_libraries(moe_router_cpu_amx PRIVATE ${onednn_static})
else()
  add_subdirectory(onednn)
  add_dependencies(moe_router_cpu_amx moer_onednn)
endif()
