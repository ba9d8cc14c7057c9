#include "cpu/gemm/packed_weight.hpp"

#include <algorithm>
#include <cstring>

#include "moe_router/kit/view.hpp"

namespace moe_router::gemm {
namespace {

// kRun neighbouring inputs stay together. Going a few inputs at a time keeps the writes in cache.
template <class Element, int kRun, class Read>
void transpose(const Panels& to, Read read) {
  for (int64_t panel = 0; panel < to.count; ++panel) {
    auto* elements = reinterpret_cast<Element*>(to.data + panel * to.bytes_each);
    const int64_t first_n = panel * to.width;
    const int64_t outputs = std::min(to.width, to.n - first_n);
    for (int64_t first = 0; first < to.k; first += kDepthMultiple) {
      const int64_t end = std::min(first + kDepthMultiple, to.k);
      for (int64_t n = 0; n < outputs; ++n) {
        for (int64_t k = first; k < end; ++k) {
          elements[(k / kRun * to.width + n) * kRun + k % kRun] = read(first_n + n, k);
        }
      }
    }
  }
}

}  // namespace

PackedWeight::PackedWeight(const moer_tensor& weight, int64_t lanes) {
  panels_.dtype = weight.dtype;
  panels_.n = weight.shape[0];
  panels_.k = weight.shape[1];
  panels_.padded_n = round_up(panels_.n, lanes);
  panels_.depth = round_up(panels_.k, kDepthMultiple);
  panels_.width = std::min(kMaxPanelWidth, panels_.padded_n);
  panels_.count = divide_up(panels_.n, panels_.width);
  panels_.bytes_each = panels_.depth * panels_.width * kit::size_of(weight.dtype);

  const size_t size = panels_.count * panels_.bytes_each;
  memory_.reset(static_cast<std::byte*>(operator new (size, std::align_val_t{kCacheLine})));
  panels_.data = memory_.get();
  std::memset(panels_.data, 0, size);
  fill(weight);
}

void PackedWeight::fill(const moer_tensor& weight) {
  const kit::View from = kit::view_of(&weight);
  const auto value = [from](int64_t row, int64_t k) { return from.number(row, k); };
  const auto bits = [from](int64_t row, int64_t k) { return from.row<uint16_t>(row)[k]; };
  switch (panels_.dtype) {
    case MOER_BF16: return transpose<uint16_t, 2>(panels_, bits);
    case MOER_F16: return transpose<uint16_t, 1>(panels_, bits);
    default: return transpose<float, 1>(panels_, value);
  }
}

}  // namespace moe_router::gemm
