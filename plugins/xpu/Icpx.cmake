# DPC++ through custom commands, so that the rest of the project keeps its own compiler.
find_program(MOER_ICPX icpx DOC "Intel's DPC++ compiler")

# Builds `output` from one SYCL source, with the include folders of LIBRARY.
function(moer_build_sycl target output)
  cmake_parse_arguments(ARG "" "SOURCE;LIBRARY" "LINK;DEPENDS" ${ARGN})
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${ARG_SOURCE}.o)
  set(includes $<TARGET_PROPERTY:${ARG_LIBRARY},INTERFACE_INCLUDE_DIRECTORIES>)
  # By default icpx reorders sums, and devices round division and square roots loosely.
  # A module per kernel lets a router compile only the kernels that it runs.
  set(flags -fsycl -O2 -fp-model=precise -ffp-contract=off -foffload-fp32-prec-div
      -foffload-fp32-prec-sqrt -fsycl-device-code-split=per_kernel)
  add_custom_command(OUTPUT ${object} DEPENDS ${ARG_SOURCE} DEPFILE ${object}.d
    COMMAND ${MOER_ICPX} ${flags} -Wno-overriding-option -std=c++20 -fPIC -fvisibility=hidden
            -Wall -Wextra -Wshadow $<$<BOOL:${MOER_WERROR}>:-Werror> "-I$<JOIN:${includes},;-I>"
            -MMD -MF ${object}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${ARG_SOURCE} -o ${object}
    COMMENT "Building SYCL object ${ARG_SOURCE}.o" COMMAND_EXPAND_LISTS VERBATIM)
  add_custom_command(OUTPUT ${output} DEPENDS ${object} ${ARG_DEPENDS}
    COMMAND ${MOER_ICPX} ${flags} -Wno-overriding-option -static-intel ${object} ${ARG_LINK}
            -o ${output}
    COMMENT "Linking SYCL target ${target}" COMMAND_EXPAND_LISTS VERBATIM)
  add_custom_target(${target} ALL DEPENDS ${output})
endfunction()
