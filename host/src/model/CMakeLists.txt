add_library(moer_host_model OBJECT describe.cpp drafts.cpp engine_families.cpp folder.cpp identify.cpp keys.cpp
            layers.cpp model.cpp names.cpp rule.cpp transformers_families.cpp unread.cpp)
target_include_directories(moer_host_model PRIVATE ..)
target_link_libraries(moer_host_model PUBLIC moer_text)
