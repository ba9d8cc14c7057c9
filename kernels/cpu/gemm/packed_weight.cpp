#include "cpu/gemm/packed_weight.hpp"

#include <algorithm>

#include "moe_router/kit/view.hpp"

namespace moe_router::gemm {
namespace {

// kRun neighbouring inputs stay together. Going a few inputs at a time keeps the writes in cache.
template <class Element, int kRun, class Read>
void transpose(const Panels& to, Read read) {
  const int64_t swapped = to.is_swapped ? 1 : 0;
  for (int64_t panel = 0; panel < to.count; ++panel) {
    auto* elements = reinterpret_cast<Element*>(to.data + panel * to.bytes_each);
    const int64_t first_n = panel * to.width;
    const int64_t outputs = std::min(to.width, to.n - first_n);
    for (int64_t first = 0; first < to.k; first += kDepthMultiple) {
      const int64_t end = std::min(first + kDepthMultiple, to.k);
      for (int64_t n = 0; n < outputs; ++n) {
        for (int64_t k = first; k < end; ++k) {
          elements[(k / kRun * to.width + n) * kRun + (k ^ swapped) % kRun] = read(first_n + n, k);
        }
      }
    }
  }
}

bool holds_tiny(const Panels& panels) {
  const auto* first = reinterpret_cast<const uint16_t*>(panels.data);
  return std::count_if(first, first + panels.count * panels.bytes_each / 2, [](uint16_t number) {
           return (number & 0x7FFFU) - 1 < kTinyBf16 - 1U;  // 0 wraps around
         }) != 0;
}

}  // namespace

PackedWeight::PackedWeight(const moer_tensor& weight, int64_t lanes, bool for_dot_products) {
  panels_.is_swapped = for_dot_products && weight.dtype == MOER_BF16 && lanes == 16;
  panels_.dtype = weight.dtype;
  panels_.n = weight.shape[0];
  panels_.k = weight.shape[1];
  panels_.padded_n = round_up(panels_.n, lanes);
  panels_.depth = round_up(panels_.k, kDepthMultiple);
  panels_.width = std::min(kMaxPanelWidth, panels_.padded_n);
  panels_.count = divide_up(panels_.n, panels_.width);
  panels_.bytes_each = panels_.depth * panels_.width * kit::size_of(weight.dtype);

  memory_.resize(divide_up(panels_.count * panels_.bytes_each, kCacheLine));
  panels_.data = reinterpret_cast<std::byte*>(memory_.data());
  fill(weight);
}

void PackedWeight::fill(const moer_tensor& weight) {
  const kit::View from = kit::view_of(&weight);
  const auto value = [from](int64_t row, int64_t k) { return from.number(row, k); };
  const auto bits = [from](int64_t row, int64_t k) { return from.row<uint16_t>(row)[k]; };
  switch (panels_.dtype) {
    case MOER_BF16: transpose<uint16_t, 2>(panels_, bits); break;
    case MOER_F16: transpose<uint16_t, 1>(panels_, bits); break;
    default: transpose<float, 1>(panels_, value);
  }
  panels_.holds_tiny = panels_.is_swapped && holds_tiny(panels_);
}

}  // namespace moe_router::gemm
