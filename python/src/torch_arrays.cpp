// torch tensors, through Python and DLPack alone, so that one build serves every torch release.
#include <dlpack/dlpack.h>
#include <sys/mman.h>

#include <vector>

#include "arrays.hpp"
#include "moe_router/kit/floats.hpp"

namespace moe_router::python {
namespace {

// NULL for a torch that has no such function.
DLPackDLTensorFromPyObjectNoSync find_exchange(nb::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return api->header.version.major == DLPACK_MAJOR_VERSION ? api->dltensor_from_py_object_no_sync
                                                           : nullptr;
}

moer_dtype dtype_of(DLDataType type) {
  const int bits = type.bits;
  switch (type.code) {
    case kDLFloat: return bits == 32 ? MOER_F32 : bits == 16 ? MOER_F16 : 0;
    case kDLBfloat: return MOER_BF16;
    case kDLInt: return bits == 32 ? MOER_I32 : bits == 64 ? MOER_I64 : bits == 8 ? kInt8 : 0;
    case kDLUInt: return bits == 8 ? kUint8 : 0;
    case kDLFloat8_e4m3fn: return MOER_F8_E4M3;
    case kDLFloat8_e8m0fnu: return MOER_E8M0;
    case kDLFloat4_e2m1fn: return type.lanes == 2 ? MOER_FP4X2 : 0;
    case kDLBool: return MOER_BOOL;
    default: return 0;
  }
}

bool is_true(nb::handle object) { return object.is(Py_True) || PyObject_IsTrue(object.ptr()) == 1; }

// Faulting a fresh block in by small pages takes longer than filling it. NumPy gives the same
// advice for its own arrays.
void advise_huge_pages(void* data, size_t size) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (size < kAlwaysMapped) return;
  std::align(kHugePage, kHugePage, data, size);
  madvise(data, size - size % kHugePage, MADV_HUGEPAGE);
}

class TorchArrays final : public Arrays {
 public:
  explicit TorchArrays(nb::handle hooks)
      : hooks_(nb::borrow(hooks)),
        exchange_(find_exchange(hooks.attr("exchange_api"))),
        openmp_(find_openmp(nb::str(hooks.attr("library")).c_str())) {
    for (const nb::handle probe : hooks.attr("watchers")) watchers_.push_back(nb::borrow(probe));
    for (const kit::DtypeRow& row : kit::kDtypes)
      dtypes_.at(row.dtype) = nb::getattr(torch_, row.torch, nb::none());
  }

  [[nodiscard]] const char* noun() const override { return "a torch tensor"; }

  [[nodiscard]] bool holds(nb::handle object) const override {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) != 0;
  }

  [[nodiscard]] Layout layout(nb::handle tensor, const char* name) const override {
    Layout layout = exchange_ != nullptr ? exchanged(tensor, name) : queried(tensor, name);
    if (layout.dtype == 0 || layout.shape.product() == 0) return layout;
    if (lacks_memory(tensor, layout)) throw OpaqueTensor(name);
    // torch can negate a view by a flag alone.
    if (layout.dtype != MOER_BOOL && is_true(is_neg_(tensor))) layout.native = false;
    return layout;
  }

  [[nodiscard]] nb::object compact(nb::handle tensor) const override {
    using namespace nb::literals;
    return tensor.attr("detach")().attr("clone")("memory_format"_a =
                                                     torch_.attr("contiguous_format"));
  }

  [[nodiscard]] Allocation empty(const Extents& shape, moer_dtype dtype) const override {
    const auto mix = [](size_t hash, int64_t size) { return hash * 31 + size; };
    Geometry& known =
        geometries_.at(std::accumulate(shape.begin(), shape.end(), size_t{0}, mix) % kGeometries);
    if (!known.sizes.is_valid() || shape != known.shape) {
      known = {shape, shape.tuple(), shape.contiguous_strides().tuple()};
    }
    // With references of its own, since another thread may run meanwhile.
    nb::object tensor =
        empty_strided_(nb::object(known.sizes), nb::object(known.strides), dtypes_.at(dtype));
    if (DLTensor view; exchange_ != nullptr && on_cpu() && exchange_(tensor.ptr(), &view) == 0) {
      return {std::move(tensor), static_cast<char*>(view.data) + view.byte_offset};
    }
    PyErr_Clear();
    void* data = data_of(tensor, "an output");
    return {std::move(tensor), data};
  }

  // A buffer that Inductor gives is as new as one of ours.
  void expect_writing(const moer_tensor& output) const override {
    if (output.rank != 2 || output.row_stride != output.shape[1] || !on_cpu()) return;
    advise_huge_pages(output.data, output.shape[0] * output.shape[1] * kit::size_of(output.dtype));
  }

  [[nodiscard]] bool watches(std::span<const nb::handle> arrays) const override {
    if (std::ranges::any_of(watchers_, [](nb::handle watching) { return is_true(watching()); }) ||
        nb::cast<int>(dual_level_()) >= 0) {
      return true;
    }
    const bool grad_enabled = is_true(is_grad_enabled_());
    return std::ranges::any_of(arrays, [&](nb::handle array) {
      if (!array.type().is(tensor_) && !array.type().is(parameter_)) return holds(array);
      return grad_enabled && is_true(array.attr(requires_grad_));
    });
  }

  void mark_written(std::span<const nb::handle> arrays) const override {
    nb::tuple_builder tensors(arrays.size());
    for (const nb::handle array : arrays) tensors.put(nb::borrow(array));
    increment_version_(tensors.commit());
  }

  [[nodiscard]] bool begin_counting(nb::handle load) const override {
    return is_true(parking_at_exit([&] { return begin_counting_(load); }));
  }

  [[nodiscard]] nb::object pop_default_device() const override {
    // The default device is always at the bottom of the stack of modes.
    if (nb::cast<int>(count_modes_()) != 1) return {};
    nb::object mode = pop_mode_();
    if (mode.type().is(device_mode_)) return mode;
    push_mode_(mode);
    return {};
  }

  void push_default_device(nb::handle popped) const noexcept override {
    Py_XDECREF(PyObject_CallFunctionObjArgs(push_mode_.ptr(), popped.ptr(), nullptr));
  }

  [[nodiscard]] std::optional<moer_stream> stream() const override {
    if (on_cpu()) return std::nullopt;
    const nb::object stream = parking_at_exit([&] { return current_stream_(); });
    return moer_stream{sizeof(moer_stream), nb::cast<moer_stream_kind>(stream[0]),
                       nb::cast<int32_t>(stream[1]), PyLong_AsVoidPtr(nb::object(stream[2]).ptr())};
  }

  [[nodiscard]] bool has_threads() const override { return on_cpu(); }

  [[nodiscard]] Team team() const override {
    // The call also sizes this thread's team, if torch has not done so yet.
    return {openmp_, nb::cast<int64_t>(get_num_threads_())};
  }

 private:
  void add(nb::handle load, nb::handle counts) const override {
    hooks_.attr("add_counts")(load, counts);
  }

  [[nodiscard]] bool on_cpu() const { return current_stream_.is_none(); }

  // A view of a storage that was freed, or never had memory, has its offset for an address.
  [[nodiscard]] bool lacks_memory(nb::handle tensor, const Layout& layout) const {
    constexpr uintptr_t kLargestOffset = uintptr_t{1} << 40;
    const auto address = reinterpret_cast<uintptr_t>(layout.data);
    if (address == 0) return true;
    return address < kLargestOffset && address == nb::cast<uintptr_t>(storage_offset_(tensor)) *
                                                      std::max(kit::size_of(layout.dtype), 1);
  }

  void check_device(nb::handle tensor, const char* name) const {
    const nb::object device = tensor.attr(device_name_);
    if (device.equal(device_)) return;
    if (is_true(tensor.attr("is_meta"))) throw OpaqueTensor(name);
    refuse(name, "is on " + str_of(device) + ", wanted the router's device, " + str_of(device_));
  }

  [[nodiscard]] void* data_of(nb::handle tensor, const char* name) const {
    try {
      return PyLong_AsVoidPtr(data_ptr_(tensor).ptr());
    } catch (const nb::python_error&) {
      throw OpaqueTensor(name);
    }
  }

  [[nodiscard]] Layout exchanged(nb::handle tensor, const char* name) const {
    DLTensor view;
    if (exchange_(tensor.ptr(), &view) != 0) {
      PyErr_Clear();
      return queried(tensor, name);  // which can tell why
    }
    // DLPack numbers Intel's GPUs otherwise than torch does.
    if (!on_cpu() || view.device.device_type != kDLCPU) check_device(tensor, name);
    check_rank(name, view.ndim);
    return {.data = static_cast<char*>(view.data) + view.byte_offset,
            .dtype = dtype_of(view.dtype),
            .shape = Extents(view.shape, view.shape + view.ndim),
            .strides = Extents(view.strides, view.strides + view.ndim)};
  }

  [[nodiscard]] Layout queried(nb::handle tensor, const char* name) const {
    check_device(tensor, name);
    if (is_true(tensor.attr(is_nested_))) throw OpaqueTensor(name);
    Layout layout{.data = data_of(tensor, name)};
    const nb::object dtype = tensor.attr(dtype_name_);
    for (const kit::DtypeRow& row : kit::kDtypes) {
      if (dtype.is(dtypes_.at(row.dtype))) layout.dtype = row.dtype;
    }
    if (layout.dtype == 0) layout.dtype = torch_dtype(dtype);
    const auto shape = nb::borrow<nb::tuple>(tensor.attr(shape_));
    check_rank(name, shape.size());
    const auto strides = nb::borrow<nb::tuple>(stride_(tensor));
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      layout.shape.push_back(nb::cast<int64_t>(shape[axis]));
      layout.strides.push_back(nb::cast<int64_t>(strides[axis]));
    }
    return layout;
  }

  nb::object hooks_;
  DLPackDLTensorFromPyObjectNoSync exchange_;
  OpenMp openmp_;
  std::vector<nb::object> watchers_;
  std::array<nb::object, kit::kDtypes.size() + 1> dtypes_;

  // At decode the outputs have the same few shapes, call after call.
  struct Geometry {
    Extents shape;
    nb::object sizes;
    nb::object strides;
  };
  static constexpr size_t kGeometries = 61;
  mutable std::array<Geometry, kGeometries> geometries_;

  nb::object device_ = hooks_.attr("device");
  nb::object empty_strided_ = hooks_.attr("empty_strided");
  nb::object current_stream_ = hooks_.attr("current_stream");
  nb::object begin_counting_ = hooks_.attr("begin_counting");

  nb::module_ private_ = nb::module_::import_("moe_router._torch.private");
  nb::object increment_version_ = private_.attr("increment_version");
  nb::object dual_level_ = private_.attr("dual_level");
  nb::object count_modes_ = private_.attr("count_function_modes");
  nb::object pop_mode_ = private_.attr("pop_function_mode");
  nb::object push_mode_ = private_.attr("push_function_mode");
  nb::object device_mode_ = private_.attr("DefaultDeviceMode");

  nb::module_ torch_ = nb::module_::import_("torch");
  nb::object tensor_ = torch_.attr("Tensor");
  nb::object parameter_ = torch_.attr("nn").attr("Parameter");
  nb::object is_grad_enabled_ = torch_.attr("is_grad_enabled");
  nb::object get_num_threads_ = torch_.attr("get_num_threads");
  nb::object data_ptr_ = tensor_.attr("data_ptr");
  nb::object is_neg_ = tensor_.attr("is_neg");
  nb::object storage_offset_ = tensor_.attr("storage_offset");
  nb::object stride_ = tensor_.attr("stride");

  nb::object device_name_ = interned("device");
  nb::object dtype_name_ = interned("dtype");
  nb::object is_nested_ = interned("is_nested");
  nb::object requires_grad_ = interned("requires_grad");
  nb::object shape_ = interned("shape");
};

}  // namespace

std::shared_ptr<Arrays> torch_arrays(nb::handle hooks) {
  return std::make_shared<TorchArrays>(hooks);
}

}  // namespace moe_router::python
