#include "cpu/gate/packed_weight.hpp"

#include <algorithm>
#include <cstring>

#include "moe_router/kit/batch.hpp"

namespace moe_router::cpu_gate {
namespace {

// kRun neighbouring columns stay together. Going a few columns at a time keeps the writes in cache.
template <class Element, int kRun, class Read>
void transpose(const Panels& to, Read read) {
  for (int64_t panel = 0; panel < to.count; ++panel) {
    auto* elements = reinterpret_cast<Element*>(to.data + panel * to.bytes_each);
    const int64_t first_expert = panel * to.width;
    const int64_t experts = std::min(to.width, to.experts - first_expert);
    for (int64_t first = 0; first < to.hidden_size; first += kColumnMultiple) {
      const int64_t end = std::min(first + kColumnMultiple, to.hidden_size);
      for (int64_t expert = 0; expert < experts; ++expert) {
        for (int64_t column = first; column < end; ++column) {
          elements[(column / kRun * to.width + expert) * kRun + column % kRun] =
              read(first_expert + expert, column);
        }
      }
    }
  }
}

}  // namespace

PackedWeight::PackedWeight(const moer_tensor& weight, int64_t lanes) {
  panels_.dtype = weight.dtype;
  panels_.experts = weight.shape[0];
  panels_.hidden_size = weight.shape[1];
  panels_.padded_experts = round_up(panels_.experts, lanes);
  panels_.columns = round_up(panels_.hidden_size, kColumnMultiple);
  panels_.width = std::min(kMaxPanelWidth, panels_.padded_experts);
  panels_.count = divide_up(panels_.experts, panels_.width);
  panels_.bytes_each = panels_.columns * panels_.width * kit::size_of(weight.dtype);

  const size_t size = panels_.count * panels_.bytes_each;
  memory_.reset(static_cast<std::byte*>(operator new (size, std::align_val_t{kCacheLine})));
  panels_.data = memory_.get();
  std::memset(panels_.data, 0, size);
  fill(weight);
}

void PackedWeight::fill(const moer_tensor& weight) {
  const kit::View from = kit::view_of(&weight);
  const auto value = [from](int64_t row, int64_t column) { return from.number(row, column); };
  const auto bits = [from](int64_t row, int64_t column) { return from.row<uint16_t>(row)[column]; };
  switch (panels_.dtype) {
    case MOER_BF16: return transpose<uint16_t, 2>(panels_, bits);
    case MOER_F16: return transpose<uint16_t, 1>(panels_, bits);
    default: return transpose<float, 1>(panels_, value);
  }
}

}  // namespace moe_router::cpu_gate
