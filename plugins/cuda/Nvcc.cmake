# nvcc through custom commands: CMake's own CUDA language knows C++20 only from 3.25.2.

# All of the plugin but its kernels. The tests also build these against a simulated device.
set(MOER_CUDA_HOST_SOURCES blas.cpp context.cpp gate.cpp library.cpp plugin.cpp queue.cpp)
list(TRANSFORM MOER_CUDA_HOST_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)

# Sets `missing` to what keeps CUDA code from being built, or to nothing.
macro(moer_find_nvcc missing)
  find_package(CUDAToolkit QUIET)
  find_path(MOER_CUBLASLT_INCLUDE_DIR cublasLt.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
  set(${missing} "")
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    set(${missing} "nvcc was not found; put it on PATH or set CUDAToolkit_ROOT")
  elseif(CUDAToolkit_VERSION VERSION_LESS 12)
    set(${missing} "the CUDA Toolkit is ${CUDAToolkit_VERSION}, wanted 12 or later")
  elseif(NOT MOER_CUBLASLT_INCLUDE_DIR)
    set(${missing} "the CUDA Toolkit has no cublasLt.h; install cuBLAS's development files")
  endif()
endmacro()

set(MOER_CUDA_ARCHITECTURES "80;90;100;120" CACHE STRING
    "Cubins to build where nvcc knows them; the last one's PTX serves later GPUs")

function(moer_cuda_targets flags)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
  set(made "")
  foreach(arch ${MOER_CUDA_ARCHITECTURES})
    if(arch GREATER_EQUAL 80 AND known MATCHES "sm_${arch}\n")
      list(APPEND made -gencode=arch=compute_${arch},code=sm_${arch})
      set(last ${arch})
    else()
      message(STATUS "Leaving out sm_${arch}: it is below sm_80, or this nvcc does not know it")
    endif()
  endforeach()
  if(NOT made)
    message(FATAL_ERROR "none of MOER_CUDA_ARCHITECTURES can be built: ${MOER_CUDA_ARCHITECTURES}")
  endif()
  set(${flags} ${made} -gencode=arch=compute_${last},code=compute_${last} PARENT_SCOPE)
endfunction()

# Compiles `source`, and sets `object` to the result. With MOER_WERROR, a kernel that spills or
# uses local memory fails the build.
function(moer_compile_cuda object source)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${source}.o)
  moer_cuda_targets(targets)
  set(includes $<TARGET_PROPERTY:moer_simt,INTERFACE_INCLUDE_DIRECTORIES>)
  add_custom_command(OUTPUT ${output} DEPENDS ${source} DEPFILE ${output}.d
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -O2 ${targets} --threads=2
            --fmad=false --ftz=false --prec-div=true --prec-sqrt=true
            -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
            $<$<BOOL:${MOER_WERROR}>:--Werror=all-warnings>
            -Xcompiler=-fPIC,-fvisibility=hidden "-I$<JOIN:${includes},;-I>"
            -MD -MF ${output}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${output}
    COMMENT "Building CUDA object ${source}.o" COMMAND_EXPAND_LISTS VERBATIM)
  set(${object} ${output} PARENT_SCOPE)
endfunction()
