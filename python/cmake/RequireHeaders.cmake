# Stops a source install at once, with all that is missing and the one line that installs it.
set(missing)
foreach(header yaml-cpp/yaml.h boost/dll/shared_library.hpp hwy/highway.h CLI/CLI.hpp
               nlohmann/json.hpp fmt/format.h)
  unset(found)
  find_file(found ${header} NO_CACHE)
  if(NOT found)
    list(APPEND missing ${header})
  endif()
endforeach()

file(STRINGS ${PROJECT_SOURCE_DIR}/scripts/build-packages.txt packages)
find_package(Python QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  list(APPEND missing Python.h)
  list(APPEND packages python3-dev)
endif()

if(missing)
  list(JOIN missing ", " missing)
  list(JOIN packages " " packages)
  # The leading space keeps CMake from wrapping the line.
  message(FATAL_ERROR "moe-router needs headers that are not installed: ${missing}. "
                      "On Debian or Ubuntu, run this and try again:\n"
                      " sudo apt-get install ${packages}")
endif()
