# Compiler settings and the build tree's layout, for every target.
option(MOER_WERROR "Treat warnings as errors" OFF)
set(MOER_SANITIZE "" CACHE STRING "A -fsanitize= list, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
else()
  # The build type is the parent's to choose. Without one, the kernels would not be optimized.
  add_compile_options("$<$<CONFIG:>:-O3;-DNDEBUG>")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_C_STANDARD 99)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# The host finds a plugin by its name, in moe_router/ beside itself, in each configuration.
get_property(multi_config GLOBAL PROPERTY GENERATOR_IS_MULTI_CONFIG)
if(multi_config)
  string(APPEND CMAKE_LIBRARY_OUTPUT_DIRECTORY /$<CONFIG>)
endif()
set(MOER_PLUGIN_DIR ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/moe_router)
foreach(config ${CMAKE_BUILD_TYPE} ${CMAKE_CONFIGURATION_TYPES})
  string(TOUPPER ${config} config)
  set(CMAKE_${config}_POSTFIX "")
  unset(CMAKE_LIBRARY_OUTPUT_DIRECTORY_${config})
endforeach()

# Contraction would fuse a multiply and an add on some CPUs only, and the bits would differ.
set(moer_flags -Wall -Wextra -Wshadow -ffp-contract=off)
if(MOER_WERROR)
  list(APPEND moer_flags -Werror)
endif()
if(MOER_SANITIZE)
  list(APPEND moer_flags -fsanitize=${MOER_SANITIZE} -fno-sanitize-recover=all
       -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${MOER_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${moer_flags}>")

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)

# Where the scripts keep toolchains, outside the checkout. scripts/lib.sh has the same rule.
if(NOT "$ENV{MOE_ROUTER_CACHE}" STREQUAL "")
  set(MOER_CACHE_DIR $ENV{MOE_ROUTER_CACHE})
elseif(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(MOER_CACHE_DIR $ENV{XDG_CACHE_HOME}/moe-router)
else()
  set(MOER_CACHE_DIR $ENV{HOME}/.cache/moe-router)
endif()
