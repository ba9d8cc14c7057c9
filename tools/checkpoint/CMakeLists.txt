add_library(moer_checkpoint STATIC src/file.cpp src/header.cpp src/layer.cpp src/model_folder.cpp
            src/routes.cpp src/safetensors.cpp src/tensor.cpp)
target_include_directories(moer_checkpoint PUBLIC include)
target_link_libraries(moer_checkpoint PUBLIC moer_text)
