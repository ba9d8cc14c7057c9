#include "arrays.hpp"

namespace moe_router::python {
namespace {

[[noreturn]] void refuse(const char* name, const std::string& reason) {
  throw Error(MOER_INVALID_ARGUMENT, std::string(name) + " " + reason);
}

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

int64_t width(const Layout& layout) { return layout.rank == 2 ? layout.shape[1] : 1; }

bool describable(const Layout& layout) {
  if (!layout.native) return false;
  if (layout.shape[0] == 0) return true;
  if (width(layout) > 1 && layout.strides[1] != 1) return false;
  return layout.shape[0] == 1 || layout.strides[0] >= width(layout);
}

}  // namespace

nb::tuple shape_tuple(std::span<const int64_t> sizes) {
  return sizes.size() == 2 ? nb::make_tuple(sizes[0], sizes[1]) : nb::make_tuple(sizes[0]);
}

const moer_tensor* Borrowed::take(const Arrays& arrays, nb::handle array, const char* name,
                                  Access access) {
  if (array.is_none()) return nullptr;
  if (!arrays.holds(array)) {
    throw nb::type_error((std::string(name) + " is of type " + nb::inst_name(array).c_str() +
                          ", wanted " + arrays.noun() + " like the first tensor")
                             .c_str());
  }
  Layout layout = arrays.layout(array, name);
  if (layout.dtype == 0) {
    refuse(name, "has type " + text_of(array.attr("dtype")) +
                     ", wanted float32, bfloat16 or float16 for values, int32 or int64 for "
                     "indices, and bool for a mask");
  }
  if (layout.rank > 2) {
    const nb::object shape = array.attr("shape");
    refuse(name,
           "has shape " + text_of(nb::list(nb::handle(shape))) + ", wanted a matrix or a vector");
  }
  if (access == Access::kAdd && !layout.writable) refuse(name, "is read-only");
  if (!describable(layout)) {
    copy_ = arrays.compact(array);
    layout = arrays.layout(copy_, name);
  }
  // The stride of a single row means nothing, and libraries leave any value there.
  const int64_t stride = layout.shape[0] > 1 ? layout.strides[0] : width(layout);
  // A scalar passes as a vector of one, which is how engines keep their token counts.
  tensor_ = layout.rank == 2
                ? matrix(layout.data, layout.dtype, layout.shape[0], layout.shape[1], stride)
                : vector(layout.data, layout.dtype, layout.shape[0], stride);
  return &tensor_;
}

void Borrowed::write_back(nb::handle array) const {
  if (copy_.is_valid()) array[nb::ellipsis()] = copy_;
}

}  // namespace moe_router::python
