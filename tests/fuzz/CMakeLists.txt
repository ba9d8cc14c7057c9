# The readers' own objects, so that a fuzzer needs neither the rest of the host nor a plugin.
set(readers moer_host_config moer_host_model moer_checkpoint nlohmann_json::nlohmann_json)
moer_add_test(fuzz_inputs SOURCES replay_test.cpp targets.cpp LIBRARIES ${readers})

if(MOER_SANITIZE MATCHES fuzzer-no-link) # as scripts/fuzz sets it
  add_executable(moer_fuzzer fuzzer.cpp targets.cpp)
  target_link_libraries(moer_fuzzer PRIVATE ${readers})
  target_link_options(moer_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
