// NumPy arrays, read through __array_struct__: the buffer protocol refuses ml_dtypes' types.
#include "arrays.hpp"

namespace moe_router::python {
namespace {

// PyArrayInterface, from NumPy's array interface protocol.
struct ArrayInterface {
  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  const Py_intptr_t* shape;
  const Py_intptr_t* strides;  // in bytes
  void* data;
};
constexpr int kAligned = 0x100;
constexpr int kNotSwapped = 0x200;
constexpr int kWritable = 0x400;

moer_dtype dtype_of(const ArrayInterface& view, nb::handle array) {
  const int size = view.item_size;
  switch (view.kind) {
    case 'f': return size == 4 ? MOER_F32 : size == 2 ? MOER_F16 : 0;
    case 'i': return size == 4 ? MOER_I32 : size == 8 ? MOER_I64 : size == 1 ? kInt8 : 0;
    case 'u': return size == 1 ? kUint8 : 0;
    case 'b': return MOER_BOOL;
    case 'V': {
      const nb::str name(array.attr("dtype").attr("type").attr("__name__"));
      return dtype_named(name.c_str(), &kit::DtypeRow::numpy);
    }
    default: return 0;
  }
}

// Linux keeps freed pages with the CPU that freed them. A worker that faulted them in would get
// cold ones at every call, which a hypervisor may have taken back, at 30 times the cost.
void fault_in(volatile char* data, int64_t size) {
  constexpr int64_t kPage = 4096;
  if (size < kAlwaysMapped) return;
  const GilReleased unlocked;
  for (int64_t at = 0; at < size; at += kPage) data[at] = 0;
}

class NumpyArrays final : public Arrays {
 public:
  [[nodiscard]] const char* noun() const override { return "a NumPy array"; }

  [[nodiscard]] bool holds(nb::handle object) const override {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr())) != 0;
  }

  [[nodiscard]] Layout layout(nb::handle array, const char* name) const override {
    const auto capsule = nb::borrow<nb::capsule>(array.attr(interface_));
    const auto& view = *static_cast<const ArrayInterface*>(capsule.data());
    Layout layout{.data = view.data, .dtype = dtype_of(view, array)};
    if (layout.dtype == 0) return layout;
    check_rank(name, view.rank);
    for (int axis = 0; axis < view.rank; ++axis) {
      layout.shape.push_back(view.shape[axis]);
      layout.strides.push_back(view.strides[axis] / view.item_size);
    }
    if (!array.type().is(type_)) refuse_masked(array, name);
    // NumPy counts an array as aligned only if its strides are too.
    layout.native = (view.flags & kAligned) != 0 && (view.flags & kNotSwapped) != 0;
    layout.writable = (view.flags & kWritable) != 0;
    return layout;
  }

  [[nodiscard]] nb::object compact(nb::handle array) const override {
    return array.attr("astype")(array.attr("dtype").attr("newbyteorder")("="), "C");
  }

  [[nodiscard]] Allocation empty(const Extents& shape, moer_dtype dtype) const override {
    nb::object& type = dtypes_.at(dtype);
    // NumPy knows bfloat16 only once ml_dtypes is imported, which the array that asks for it shows.
    if (!type.is_valid()) type = numpy_.attr("dtype")(kit::dtype_row(dtype).numpy);
    nb::object array = shape.size() == 1 ? empty_(shape[0], type) : empty_(shape.tuple(), type);
    const auto capsule = nb::borrow<nb::capsule>(array.attr(interface_));
    void* data = static_cast<const ArrayInterface*>(capsule.data())->data;
    fault_in(static_cast<char*>(data), shape.product() * kit::size_of(dtype));
    return {std::move(array), data};
  }

 private:
  // What lies under a mask is not the array's value.
  void refuse_masked(nb::handle array, const char* name) const {
    if (nb::cast<bool>(numpy_.attr("ma").attr("is_masked")(array))) {
      refuse(name, "has masked elements, wanted a plain array");
    }
  }

  nb::module_ numpy_ = nb::module_::import_("numpy");
  nb::object type_ = numpy_.attr("ndarray");
  nb::object empty_ = numpy_.attr("empty");
  nb::object interface_ = interned("__array_struct__");
  mutable std::array<nb::object, kit::kDtypes.size() + 1> dtypes_;
};

}  // namespace

std::shared_ptr<Arrays> numpy_arrays() { return std::make_shared<NumpyArrays>(); }

}  // namespace moe_router::python
