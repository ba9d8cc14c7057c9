include(Nvcc.cmake)
moer_find_nvcc(missing)
if(missing)
  moer_plugin_missing(cuda "${missing}")
  return()
endif()

moer_compile_cuda(kernels kernels.cu)
moer_add_plugin(cuda ${MOER_CUDA_HOST_SOURCES} ${kernels})
# With the static runtime the plugin loads on any machine, and can say what is missing there.
target_link_libraries(moe_router_cuda PRIVATE moer_simt CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_definitions(moe_router_cuda PRIVATE
  MOER_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
