# The binding. It is installed at the package's root, beside lib/ and bin/.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.22)
  project(moe_router_python LANGUAGES C CXX)
  include(cmake/FromBuildTree.cmake)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_DIR
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# nanobind's own sources are not held to our warnings.
get_directory_property(our_options COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  src/array_router.cpp src/arrays.cpp src/module.cpp src/numpy_arrays.cpp src/openmp.cpp
  src/outputs.cpp src/torch_arrays.cpp)
target_compile_options(_native PRIVATE ${our_options})
target_link_libraries(_native PRIVATE moe_router::host ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _native LIBRARY DESTINATION . COMPONENT python)

if(TARGET moer_host)
  include(cmake/BundleYaml.cmake)
endif()
