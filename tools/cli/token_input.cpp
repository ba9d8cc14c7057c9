#include "token_input.hpp"

#include <sys/mman.h>

#include <algorithm>

namespace moe_router::cli {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kBlockBytes = size_t{512} << 10;  // it stays in the cache between read and copy

// Faulting in small pages takes longer than reading the file and routing it.
void ask_for_huge_pages(void* data, size_t size) {
  if (std::align(kHugePageBytes, kHugePageBytes, data, size) == nullptr) return;
  madvise(data, size - size % kHugePageBytes, MADV_HUGEPAGE);
}

}  // namespace

TokenInput::TokenInput(const Router& router, const checkpoint::SafetensorsFile& file,
                       moer_route_args& args)
    : entry_(file.entries().at(args.logits != nullptr ? "logits" : "hidden_states")),
      buffer_(router, entry_.end - entry_.begin) {
  const moer_tensor*& tensor = args.logits != nullptr ? args.logits : args.hidden_states;
  view_ = *tensor;
  view_.data = buffer_.data();
  tensor = &view_;
  const std::span all(static_cast<std::byte*>(buffer_.data()), buffer_.size());
  if ((router.backend_info().flags & MOER_INFO_HOST_MEMORY) != 0) {
    ask_for_huge_pages(all.data(), all.size());
  }
  std::vector<std::byte> block;
  for (size_t done = 0; done < all.size(); done += block.size()) {
    block.resize(std::min(kBlockBytes, all.size() - done));
    file.read_part(entry_, done, block);
    detail::call(moer_device_copy, router.get(), all.data() + done, block.data(), block.size(),
                 MOER_COPY_TO_DEVICE, nullptr);
  }
}

}  // namespace moe_router::cli
