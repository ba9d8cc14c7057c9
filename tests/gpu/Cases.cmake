# Apart from the tests, because scripts/gpu-check builds it without doctest or Boost.
find_package(Threads REQUIRED)
add_library(moer_simt_cases STATIC ${CMAKE_CURRENT_LIST_DIR}/cases.cpp
            ${CMAKE_CURRENT_LIST_DIR}/checks.cpp)
target_include_directories(moer_simt_cases PUBLIC ${CMAKE_CURRENT_LIST_DIR}/..)
target_link_libraries(moer_simt_cases PUBLIC moer_harness moer_simt Threads::Threads
                      ${CMAKE_DL_LIBS})
target_compile_options(moer_simt_cases PRIVATE -O1)
