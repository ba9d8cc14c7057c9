find_package(nlohmann_json REQUIRED)

add_library(moer_checkpoint STATIC file.cpp header.cpp layer.cpp model_folder.cpp safetensors.cpp
            tensor.cpp)
target_include_directories(moer_checkpoint PUBLIC ..)
target_link_libraries(moer_checkpoint PUBLIC moer_text PRIVATE nlohmann_json::nlohmann_json)
