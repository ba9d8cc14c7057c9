#include "checkpoint/safetensors.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <random>

#include "moe_router/kit/floats.hpp"
#include "text/json.hpp"
#include "text/text.hpp"

namespace moe_router::checkpoint {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr uint64_t kPrefixSize = sizeof(uint64_t);  // the header's size comes first

std::string read_string(const File& file, uint64_t offset, uint64_t size) {
  std::string text(size, '\0');
  file.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

uint64_t read_header_size(const File& file, uint64_t file_size) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kOtherFormats{{
      {"version https://git-lfs", "a Git LFS pointer (fetch the real file with `git lfs pull`)"},
      {"PK\3\4", "a zip archive, such as torch.save or numpy.savez writes"},
      {"\x93NUMPY", "a NumPy .npy file"},
      {"GGUF", "a GGUF file"},
  }};
  const std::string start = read_string(file, 0, std::min<uint64_t>(file_size, 32));
  for (const auto& [magic, format] : kOtherFormats) {
    if (start.starts_with(magic)) {
      refuse_at(file.name(), fmt::format("is {}, wanted a safetensors file", format));
    }
  }
  const size_t opening = start.find_first_not_of(" \t\r\n", kPrefixSize);
  if (start.size() <= kPrefixSize || (opening != std::string::npos && start[opening] != '{')) {
    refuse_at(file.name(),
              start.empty() ? "is empty, wanted a safetensors file" : "is not a safetensors file");
  }
  uint64_t size = 0;
  std::memcpy(&size, start.data(), kPrefixSize);
  if (size > kMaxHeaderBytes) {
    refuse_at(file.name(), fmt::format("the header is too large: {} bytes, and the limit is {} MB",
                                       size, kMaxHeaderBytes / 1'000'000));
  }
  if (size > file_size - kPrefixSize) {
    refuse_at(file.name(), fmt::format("the file is truncated: its header of {} bytes is cut at {}",
                                       size, file_size - kPrefixSize));
  }
  return size;
}

// Removes a file, unless it has been renamed by then.
struct Scratch {
  fs::path path;
  ~Scratch() {
    std::error_code ignored;
    fs::remove(path, ignored);
  }
};

}  // namespace

// O_NONBLOCK: opening a pipe that nobody writes would wait for ever.
SafetensorsFile::SafetensorsFile(const fs::path& path)
    : file_(std::make_shared<File>(path, O_RDONLY | O_NONBLOCK, path)) {
  const uint64_t file_size = file_->size();
  const uint64_t header_size = read_header_size(*file_, file_size);
  data_offset_ = kPrefixSize + header_size;
  header_ = parse_header(read_string(*file_, kPrefixSize, header_size), file_size - data_offset_,
                         file_->name());
}

StoredTensor SafetensorsFile::tensor(const std::string& name) const {
  const auto found = entries().find(name);
  if (found == entries().end()) refuse_at(file_->name(), "holds no tensor " + in_quotes(name));
  const TensorEntry& entry = found->second;
  const std::optional<moer_dtype> dtype = dtype_named(entry.dtype);
  if (!dtype) {
    refuse_at(file_->name(),
              fmt::format("tensor {} has type {}, wanted F32, BF16 or F16 for floats, I32 or I64 "
                          "for indices, and BOOL for a mask",
                          in_quotes(name), in_quotes(entry.dtype)));
  }
  return {*dtype, entry.shape,
          [file = file_, type = *dtype, shape = entry.shape, offset = data_offset_ + entry.begin] {
            Tensor tensor = zeros(type, shape);
            file->read(offset, tensor.bytes);
            return tensor;
          }};
}

void write_safetensors_to(const File& file, const Tensors& tensors) {
  // Wider elements come first, so that each tensor is aligned for a reader that maps the file.
  std::vector<const Tensors::value_type*> order;
  order.reserve(tensors.size());
  for (const auto& named : tensors) order.push_back(&named);
  std::stable_sort(order.begin(), order.end(), [](auto* left, auto* right) {
    return kit::size_of(left->second.dtype) > kit::size_of(right->second.dtype);
  });
  Json entries = Json::object();
  uint64_t offset = 0;
  for (const auto* named : order) {
    const auto& [name, tensor] = *named;
    entries[name] = {{"dtype", kit::dtype_row(tensor.dtype).safetensors},
                     {"shape", tensor.shape},
                     {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  std::string header = json_text(entries);
  header.append(-header.size() % kPrefixSize, ' ');
  const uint64_t size = header.size();
  file.write(std::as_bytes(std::span(&size, 1)));
  file.write(std::as_bytes(std::span(header)));
  for (const auto* named : order) file.write(named->second.bytes);
}

void write_safetensors(const fs::path& path, const Tensors& tensors,
                       const std::function<void(const fs::path&)>& announce) {
  std::error_code failure;
  const fs::file_status old = fs::status(path, failure);
  const bool exists = fs::exists(old);
  // A rename would put a file in the place of /dev/null or a pipe.
  if (exists && !fs::is_regular_file(old))
    return write_safetensors_to(File(path, O_WRONLY, path), tensors);

  const fs::path target = exists ? fs::canonical(path) : path;
  const fs::path partial =
      target.parent_path() / fmt::format(".moe-router-{:08x}.partial", std::random_device()());
  if (announce) announce(partial);
  const File file(partial, O_WRONLY | O_CREAT | O_EXCL, path);
  const Scratch scratch{partial};
  if (exists) fs::permissions(partial, old.permissions(), failure);  // some file systems have none
  write_safetensors_to(file, tensors);
  file.flush_to_disk();
  fs::rename(partial, target, failure);
  if (failure) refuse_at(path, "cannot write it: " + failure.message());
}

}  // namespace moe_router::checkpoint
