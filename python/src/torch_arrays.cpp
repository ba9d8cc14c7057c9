// torch tensors, through Python and DLPack alone, so that one build serves every torch release.
#include <nanobind/ndarray.h>

#include <algorithm>
#include <vector>

#include "arrays.hpp"

namespace moe_router::python {
namespace {

// DLPackExchangeAPI of DLPack 1, up to the one function that we call.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const void* previous;
  std::array<void (*)(), 3> owning_functions;
  int (*borrow)(void* object, nb::dlpack::dltensor* out);  // may be NULL
};

const ExchangeApi* exchange_api(nb::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return api->major == 1 && api->borrow != nullptr ? api : nullptr;
}

moer_dtype dtype_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  const int bits = type.bits;
  switch (static_cast<Code>(type.code)) {
    case Code::Float: return bits == 32 ? MOER_F32 : bits == 16 ? MOER_F16 : 0;
    case Code::Bfloat: return MOER_BF16;
    case Code::Int: return bits == 32 ? MOER_I32 : bits == 64 ? MOER_I64 : 0;
    case Code::Bool: return MOER_BOOL;
    default: return 0;
  }
}

nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

bool is_true(nb::handle object) { return PyObject_IsTrue(object.ptr()) == 1; }

class TorchArrays final : public Arrays {
 public:
  explicit TorchArrays(nb::handle hooks)
      : device_(hooks.attr("device")),
        empty_strided_(hooks.attr("empty_strided")),
        current_stream_(hooks.attr("current_stream")),
        exchange_(exchange_api(hooks.attr("exchange_api"))),
        parallel_(find_openmp(nb::str(hooks.attr("library")).c_str())) {
    for (const nb::handle probe : hooks.attr("watchers")) watchers_.push_back(nb::borrow(probe));
    for (size_t dtype = 1; dtype < dtypes_.size(); ++dtype) {
      dtypes_[dtype] = torch_.attr(kDtypeNames[dtype]);
    }
  }

  [[nodiscard]] const char* noun() const override { return "a torch tensor"; }

  [[nodiscard]] bool holds(nb::handle object) const override {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) != 0;
  }

  [[nodiscard]] Layout layout(nb::handle tensor, const char* name) const override {
    const Layout layout = exchange_ != nullptr ? exchanged(tensor, name) : queried(tensor, name);
    if (layout.rank > 2) return layout;
    if (layout.data == nullptr && layout.shape[0] * layout.shape[1] != 0) throw OpaqueTensor(name);
    // The imaginary part of a conjugate is negated only by a flag, and has a stride.
    if (layout.rank > 0 && layout.strides[layout.rank - 1] != 1 &&
        is_true(tensor.attr("is_neg")())) {
      throw OpaqueTensor(name);
    }
    return layout;
  }

  [[nodiscard]] nb::object compact(nb::handle tensor) const override {
    return tensor.attr("contiguous")();
  }

  [[nodiscard]] Allocation empty(std::span<const int64_t> shape, moer_dtype dtype) const override {
    const std::array<int64_t, 2> strides{shape.back(), 1};
    nb::object tensor = empty_strided_(
        shape_tuple(shape), shape_tuple(std::span(strides).last(shape.size())), dtypes_[dtype]);
    void* data = data_of(tensor, "an output");
    return {std::move(tensor), data};
  }

  [[nodiscard]] bool watches(std::span<const nb::handle> arrays,
                             bool gate_requires_grad) const override {
    bool requires_grad = gate_requires_grad;
    for (const nb::handle array : arrays) {
      if (array.is_none() || !holds(array)) continue;
      if (!array.type().is(tensor_) && !array.type().is(parameter_)) return true;
      requires_grad = requires_grad || is_true(array.attr(requires_grad_));
    }
    if (requires_grad && is_true(is_grad_enabled_())) return true;
    if (nb::cast<int>(forward_ad_.attr(current_level_)) >= 0) return true;
    return std::any_of(watchers_.begin(), watchers_.end(),
                       [](const nb::object& watching) { return is_true(watching()); });
  }

  [[nodiscard]] std::optional<moer_stream> stream() const override {
    if (on_cpu()) return std::nullopt;
    const nb::object stream = current_stream_();
    return moer_stream{sizeof(moer_stream), nb::cast<moer_stream_kind>(stream[0]),
                       nb::cast<int32_t>(stream[1]), PyLong_AsVoidPtr(nb::object(stream[2]).ptr())};
  }

  [[nodiscard]] std::optional<Team> team() const override {
    if (!on_cpu()) return std::nullopt;
    // The call also sizes this thread's team, if torch has not done so yet.
    return Team{parallel_, nb::cast<int64_t>(get_num_threads_())};
  }

 private:
  [[nodiscard]] bool on_cpu() const { return current_stream_.is_none(); }

  void check_device(nb::handle tensor, const char* name) const {
    const nb::object device = tensor.attr(device_name_);
    if (device.equal(device_)) return;
    if (is_true(tensor.attr("is_meta"))) throw OpaqueTensor(name);
    throw Error(MOER_INVALID_ARGUMENT, std::string(name) + " is on " + nb::str(device).c_str() +
                                           ", wanted the router's device, " +
                                           nb::str(device_).c_str());
  }

  [[nodiscard]] void* data_of(nb::handle tensor, const char* name) const {
    const nb::object address = nb::steal(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr_.ptr()));
    if (!address.is_valid()) {
      PyErr_Clear();
      throw OpaqueTensor(name);
    }
    return PyLong_AsVoidPtr(address.ptr());
  }

  [[nodiscard]] Layout exchanged(nb::handle tensor, const char* name) const {
    nb::dlpack::dltensor view;
    if (exchange_->borrow(tensor.ptr(), &view) != 0) {
      PyErr_Clear();
      return queried(tensor, name);  // which can tell why
    }
    // DLPack numbers Intel's GPUs otherwise than torch does.
    if (!on_cpu() || view.device.device_type != nb::device::cpu::value) check_device(tensor, name);
    Layout layout{.data = static_cast<char*>(view.data) + view.byte_offset,
                  .dtype = dtype_of(view.dtype),
                  .rank = view.ndim};
    if (layout.rank <= 2) {
      std::copy_n(view.shape, view.ndim, layout.shape.begin());
      std::copy_n(view.strides, view.ndim, layout.strides.begin());
    }
    return layout;
  }

  [[nodiscard]] Layout queried(nb::handle tensor, const char* name) const {
    check_device(tensor, name);
    Layout layout{.data = data_of(tensor, name)};
    const nb::object dtype = tensor.attr(dtype_name_);
    for (size_t known = 1; known < dtypes_.size(); ++known) {
      if (dtype.is(dtypes_[known])) layout.dtype = static_cast<moer_dtype>(known);
    }
    const auto shape = nb::borrow<nb::tuple>(tensor.attr(shape_));
    layout.rank = static_cast<int>(shape.size());
    if (layout.rank > 2) return layout;
    const auto strides = nb::borrow<nb::tuple>(tensor.attr(stride_)());
    for (int axis = 0; axis < layout.rank; ++axis) {
      layout.shape[axis] = nb::cast<int64_t>(shape[axis]);
      layout.strides[axis] = nb::cast<int64_t>(strides[axis]);
    }
    return layout;
  }

  nb::object device_;
  nb::object empty_strided_;
  nb::object current_stream_;
  const ExchangeApi* exchange_;
  OpenMpParallel parallel_;
  std::vector<nb::object> watchers_;
  std::array<nb::object, kDtypeNames.size()> dtypes_;

  nb::module_ torch_ = nb::module_::import_("torch");
  nb::module_ forward_ad_ = nb::module_::import_("torch.autograd.forward_ad");
  nb::object tensor_ = torch_.attr("Tensor");
  nb::object parameter_ = torch_.attr("nn").attr("Parameter");
  nb::object is_grad_enabled_ = torch_.attr("is_grad_enabled");
  nb::object get_num_threads_ = torch_.attr("get_num_threads");

  nb::object current_level_ = interned("_current_level");
  nb::object data_ptr_ = interned("data_ptr");
  nb::object device_name_ = interned("device");
  nb::object dtype_name_ = interned("dtype");
  nb::object requires_grad_ = interned("requires_grad");
  nb::object shape_ = interned("shape");
  nb::object stride_ = interned("stride");
};

}  // namespace

std::shared_ptr<Arrays> torch_arrays(nb::handle hooks) {
  return std::make_shared<TorchArrays>(hooks);
}

}  // namespace moe_router::python
