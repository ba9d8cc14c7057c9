add_library(moer_host_model OBJECT families.cpp keys.cpp layers.cpp model.cpp rule.cpp)
target_include_directories(moer_host_model PRIVATE ..)
target_link_libraries(moer_host_model PUBLIC moer_text)
