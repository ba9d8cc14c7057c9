# The simulated device needs only CUDA's headers, so it is tested even where MOER_CUDA is OFF.
include(${PROJECT_SOURCE_DIR}/plugins/cuda/Nvcc.cmake)
moer_find_nvcc(missing)
if(missing)
  moer_add_skipped_test(cuda "the cuda plugin" "${missing}")
  return()
endif()

add_subdirectory(gpu_check)

# One library under the names of the driver and of cuBLASLt, in a folder of its own.
set(folder ${CMAKE_CURRENT_BINARY_DIR}/simulated)
add_library(moer_simulated_cuda SHARED
  simulated/cublas_lt.cpp simulated/kernels.cpp simulated/runtime.cpp)
target_link_libraries(moer_simulated_cuda PUBLIC CUDA::toolkit PRIVATE moer_stand_in)
target_include_directories(moer_simulated_cuda PRIVATE ${PROJECT_SOURCE_DIR}/plugins)
target_compile_options(moer_simulated_cuda PRIVATE -O1)
set_target_properties(moer_simulated_cuda PROPERTIES CXX_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${folder})
foreach(name libcuda.so.1 libcublasLt.so.${CUDAToolkit_VERSION_MAJOR})
  add_custom_command(TARGET moer_simulated_cuda POST_BUILD COMMAND ${CMAKE_COMMAND} -E
                     create_symlink $<TARGET_FILE_NAME:moer_simulated_cuda> ${folder}/${name})
endforeach()

moer_add_plugin_library(moer_simulated_plugin cuda ${folder} ${MOER_CUDA_HOST_SOURCES})
target_link_libraries(moer_simulated_plugin PRIVATE moer_simt moer_simulated_cuda ${CMAKE_DL_LIBS})
target_compile_options(moer_simulated_plugin PRIVATE -O0)
target_compile_definitions(moer_simulated_plugin PRIVATE MOER_CUDA_LIBRARY_DIR="${folder}")

moer_add_test(cuda_simulated SOURCES simulated_test.cpp
              LIBRARIES moer_simt_cases moer_simulated_cuda DEPENDS moer_simulated_plugin
              PROPERTIES ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${folder})
target_compile_definitions(test_cuda_simulated PRIVATE
  MOER_SIMULATED_PLUGIN="$<TARGET_FILE:moer_simulated_plugin>")

add_executable(gpu_check_simulated)
target_link_libraries(gpu_check_simulated PRIVATE moer_gpu_check_main moer_simulated_cuda)
set_target_properties(gpu_check_simulated PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${folder})
add_dependencies(gpu_check_simulated moer_simulated_plugin)
foreach(mode check time)
  add_test(NAME cuda_simulated_${mode}
           COMMAND gpu_check_simulated $<TARGET_FILE:moer_simulated_plugin> ${mode} --brief)
endforeach()
set_tests_properties(cuda_simulated_check cuda_simulated_time PROPERTIES
                     ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${folder})

if(TARGET moe_router_cuda)
  moer_add_test(cuda SOURCES cuda_test.cpp LIBRARIES moer_simt_cases CUDA::toolkit
                DEPENDS gpu_check moer_cli)
else()
  moer_add_skipped_test(cuda "the cuda plugin" "MOER_CUDA is OFF")
endif()
