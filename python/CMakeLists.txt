# The binding. It is installed at the package's root, beside lib/ and bin/.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.22)
  project(moe_router_python LANGUAGES C CXX)
  include(cmake/FromBuildTree.cmake)
endif()

find_package(Boost 1.74 REQUIRED CONFIG)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_DIR
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# nanobind's own sources are not held to our warnings.
get_directory_property(our_options COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
find_package(nanobind CONFIG REQUIRED)

# Debian's libdlpack-dev predates the exchange API. This package carries DLPack's current header.
execute_process(COMMAND ${Python_EXECUTABLE} -c
  "from importlib.metadata import distribution as d; print(d('apache-tvm-ffi').locate_file('tvm_ffi'))"
  OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${tvm_ffi}/include REQUIRED NO_CACHE)

# STABLE_ABI takes effect from Python 3.12, where the build asks for an abi3 wheel.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  src/array_router.cpp src/arrays.cpp src/borrowed.cpp src/experts.cpp src/gate_lock.cpp src/gil.cpp
  src/module.cpp src/numpy_arrays.cpp src/openmp.cpp src/operations.cpp src/torch_arrays.cpp
  src/tracing.cpp)
target_include_directories(_native SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_include_directories(_native PRIVATE ../host/checks/include)
target_compile_options(_native PRIVATE ${our_options})
target_link_libraries(_native PRIVATE moe_router::host Boost::headers ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _native LIBRARY DESTINATION . COMPONENT python)

if(TARGET moer_host)
  include(cmake/BundleYaml.cmake)
endif()
