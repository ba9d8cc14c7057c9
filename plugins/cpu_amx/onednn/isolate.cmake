# cmake -DINPUT= -DOUTPUT= -DOPENMP= -DNM= -DSTRIP= -DPATCHELF= -P isolate.cmake
#
# Makes a copy of oneDNN's shared library that shares nothing with a process. The loader looks in
# the global scope first, whatever RTLD_LOCAL says, so a plain copy would call into an engine's
# oneDNN and OpenMP. RTLD_DEEPBIND would stop that, but breaks every replaced malloc. So the copy's
# own symbols and its OpenMP imports get the prefix moer_.
function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^\n]+" lines "${printed}")
  set(lines ${lines} PARENT_SCOPE)
endfunction()

run(${PATCHELF} --print-needed ${INPUT})
list(FILTER lines EXCLUDE REGEX "^(lib(c|m|dl|pthread|gcc_s|stdc\\+\\+)|ld-linux-x86-64)\\.so")
if(NOT lines STREQUAL "libgomp.so.1")
  message(FATAL_ERROR "${INPUT} needs '${lines}' beside the C and C++ runtimes; wanted a CPU-only "
                      "build on GNU OpenMP, which needs libgomp.so.1 alone")
endif()

run(${NM} --dynamic --portability ${INPUT})
list(FILTER lines INCLUDE REGEX "^(omp|GOMP)_|^[^ ]+ [^Uvw]")
list(TRANSFORM lines REPLACE "^([^ @]+).*" "\\1 moer_\\1\n")
file(WRITE renames.txt ${lines})

cmake_path(GET OUTPUT FILENAME soname)
run(${STRIP} -o unfinished.so ${INPUT})
# Under its old name, an engine that later asks for its own libdnnl would be handed ours.
run(${PATCHELF} --set-soname ${soname} --rename-dynamic-symbols renames.txt
    --replace-needed libgomp.so.1 ${OPENMP} --set-rpath $ORIGIN unfinished.so)
file(RENAME unfinished.so ${OUTPUT})
