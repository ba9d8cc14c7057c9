# `moe-router conformance`: the harness's cases, through the host library, in child processes.

add_library(moer_conformance STATIC child.cpp host_target.cpp properties.cpp refusals.cpp
            suite.cpp trial.cpp)
target_link_libraries(moer_conformance PUBLIC moer_harness moe_router::host
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(moer_conformance PRIVATE $<$<CONFIG:Release>:-O1>)
