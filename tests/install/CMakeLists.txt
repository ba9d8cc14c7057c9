if(NOT MOER_INSTALL OR NOT TARGET moe_router_cpu_generic)
  return()
endif()

moer_add_test(install SOURCES install_test.cpp DEPENDS moer_cli moer_plugins)
moer_add_test(subproject SOURCES subproject_test.cpp LABEL slow)
foreach(test test_install test_subproject)
  target_compile_definitions(${test} PRIVATE MOER_CMAKE="${CMAKE_COMMAND}"
    MOER_CC="${CMAKE_C_COMPILER}" MOER_CXX="${CMAKE_CXX_COMPILER}" MOER_SANITIZE="${MOER_SANITIZE}"
    MOER_GENERATOR="${CMAKE_GENERATOR}" MOER_LIBDIR="${CMAKE_INSTALL_LIBDIR}"
    MOER_LAUNCHER="${CMAKE_CXX_COMPILER_LAUNCHER}" MOER_WERROR="${MOER_WERROR}")
endforeach()
