# The simulated device needs only CUDA's headers, so it is tested even where MOER_CUDA is OFF.
include(${PROJECT_SOURCE_DIR}/plugins/cuda/Nvcc.cmake)
moer_find_nvcc(missing)
if(missing)
  moer_add_skipped_test(cuda "the cuda plugin" "${missing}")
  return()
endif()

add_subdirectory(gpu_check)
add_test(NAME cuda_gpu_check_configures_alone
         COMMAND ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_SOURCE_DIR}/gpu_check -G ${CMAKE_GENERATOR}
                 -B ${CMAKE_CURRENT_BINARY_DIR}/alone -DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/..)

# The driver with the runtime, and cuBLASLt of both releases, under their real names.
set(folder ${CMAKE_CURRENT_BINARY_DIR}/simulated)
function(moer_simulated_library target name release)
  add_library(${target} SHARED)
  target_link_libraries(${target} PUBLIC CUDA::toolkit)
  target_compile_options(${target} PRIVATE -O1)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SUFFIX .so.${release}
                        CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${folder})
endfunction()

moer_simulated_library(moer_simulated_cuda cuda 1)
target_sources(moer_simulated_cuda PRIVATE simulated/kernels.cpp simulated/runtime.cpp)
target_link_libraries(moer_simulated_cuda PRIVATE moer_stand_in)
target_include_directories(moer_simulated_cuda PRIVATE ${PROJECT_SOURCE_DIR}/plugins)
foreach(release 12 13)
  moer_simulated_library(moer_simulated_blas_${release} cublasLt ${release})
  target_sources(moer_simulated_blas_${release} PRIVATE simulated/cublas_lt.cpp)
  target_link_libraries(moer_simulated_blas_${release} PRIVATE moer_simulated_cuda moer_plugin_api)
endforeach()

moer_add_plugin_library(moer_simulated_plugin cuda ${folder} ${MOER_CUDA_HOST_SOURCES})
target_link_libraries(moer_simulated_plugin PRIVATE moer_simt moer_simulated_cuda ${CMAKE_DL_LIBS})
add_dependencies(moer_simulated_plugin moer_simulated_blas_12 moer_simulated_blas_13)
target_compile_options(moer_simulated_plugin PRIVATE -O0)
target_compile_definitions(moer_simulated_plugin PRIVATE MOER_CUDA_LIBRARY_DIR="${folder}")

# The last two depend on which libraries the process has loaded, so each is a program of its own.
file(MAKE_DIRECTORY ${folder}/no_blas)
file(CREATE_LINK ../libcuda.so.1 ${folder}/no_blas/libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}
     SYMBOLIC)
foreach(name simulated blas no_blas)
  moer_add_test(cuda_${name} SOURCES ${name}_test.cpp
    LIBRARIES moer_simt_cases moer_simulated_cuda DEPENDS moer_simulated_plugin PROPERTIES
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${folder}/${name}:${folder})
  target_compile_definitions(test_cuda_${name} PRIVATE
    MOER_SIMULATED_PLUGIN="$<TARGET_FILE:moer_simulated_plugin>")
endforeach()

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
