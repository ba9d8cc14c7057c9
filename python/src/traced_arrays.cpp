// A tracer's tensors, which are checked by the same code as real ones.
#include "arrays.hpp"

namespace moe_router::python {
namespace {

class TracedArrays final : public Arrays {
 public:
  [[nodiscard]] const char* noun() const override { return "a traced tensor"; }
  [[nodiscard]] bool holds(nb::handle /*object*/) const override { return true; }

  [[nodiscard]] Layout layout(nb::handle array, const char* name) const override {
    Layout layout;
    const std::string dtype = str_of(array.attr("dtype"));
    for (const kit::DtypeRow& row : kit::kDtypes) {
      if (dtype == std::string("torch.") + row.torch) layout.dtype = row.dtype;
    }
    const auto shape = nb::cast<nb::tuple>(array.attr("shape"));
    check_rank(name, shape.size());
    for (const nb::handle size : shape) layout.shape.push_back(nb::cast<int64_t>(size));
    layout.strides = layout.shape.contiguous_strides();
    return layout;
  }

  [[nodiscard]] nb::object compact(nb::handle array) const override { return nb::borrow(array); }

  [[nodiscard]] Allocation empty(const Extents& /*shape*/, moer_dtype /*dtype*/) const override {
    return {nb::none(), nullptr};
  }
};

}  // namespace

const Arrays& traced_arrays() {
  static const TracedArrays arrays;
  return arrays;
}

}  // namespace moe_router::python
