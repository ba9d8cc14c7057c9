// Reading and writing safetensors files. Failures throw an Error that names the file.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "checkpoint/file.hpp"
#include "checkpoint/header.hpp"

namespace moe_router::checkpoint {

// Opening reads and checks the header alone, so a file may be of any size.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  [[nodiscard]] const std::string& name() const { return file_->name(); }
  [[nodiscard]] const TensorEntries& entries() const { return header_.entries; }
  [[nodiscard]] const auto& metadata() const { return header_.metadata; }
  // Refuses a tensor that is absent, or whose type is no moer_dtype.
  [[nodiscard]] StoredTensor tensor(const std::string& name) const;
  [[nodiscard]] Tensor read(const std::string& name) const { return tensor(name).read(); }
  // Of any type. `offset` counts bytes from the tensor's start.
  void read_part(const TensorEntry& entry, uint64_t offset, std::span<std::byte> bytes) const {
    file_->read(data_offset_ + entry.begin + offset, bytes);
  }

 private:
  std::shared_ptr<const File> file_;  // its StoredTensors keep it open
  uint64_t data_offset_ = 0;
  Header header_;
};

// Replaces `path` in one step, so a failure leaves what was there. `announce` learns the name of
// the partial file before that is made.
void write_safetensors(const std::filesystem::path& path, const Tensors& tensors,
                       const std::function<void(const std::filesystem::path&)>& announce = {});
void write_safetensors_to(const File& file, const Tensors& tensors);

}  // namespace moe_router::checkpoint
