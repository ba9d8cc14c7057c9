// One call as Python states it: everything goes by its name in the contract.
#pragma once

#include <string_view>

#include "arrays.hpp"

namespace moe_router::python {

// The native side of a moe_router.Gate.
struct GateCopy {
  const Arrays* arrays;  // the library of the two tensors, which need not be a call's
  nb::object weight;
  nb::object bias;
  Gate prepared;  // in the backend's own layout
  bool requires_grad = false;
};

struct Request {
  std::string_view operation;
  nb::handle inputs;   // a dict of arrays, with the counts to add to; None stands for an absent one
  nb::handle options;  // a dict
  nb::handle outputs;  // a dict of the caller's buffers; None asks for a new array
  const GateCopy* gate = nullptr;
};

inline std::string_view text_of(nb::handle name) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(name.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<size_t>(size)};
}

template <class Visit>
void for_each_item(nb::handle dict, const Visit& visit) {
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  while (PyDict_Next(dict.ptr(), &position, &key, &value) != 0) visit(text_of(key), value);
}

// A call's arguments that are no arrays.
class Options {
 public:
  Options(nb::handle dict, std::span<const std::string_view> known) : known_(known) {
    for_each_item(dict, [&](std::string_view name, nb::handle value) {
      const size_t at = index_of(name);
      if (at == known.size()) {
        throw Error(MOER_UNSUPPORTED, "this release has no option " + std::string(name));
      }
      values_.at(at) = value;
    });
  }

  // Invalid if absent.
  [[nodiscard]] nb::handle find(std::string_view name) const {
    const size_t at = index_of(name);
    return at < known_.size() ? values_.at(at) : nb::handle();
  }
  [[nodiscard]] std::optional<int64_t> integer(const char* name) const;

 private:
  [[nodiscard]] size_t index_of(std::string_view name) const {
    return std::ranges::find(known_, name) - known_.begin();
  }

  std::span<const std::string_view> known_;
  std::array<nb::handle, 16> values_;
};

inline nb::handle required(const char* name, nb::handle array) {
  if (!array.is_valid()) refuse_type(name, nb::none(), "a NumPy array or a torch tensor");
  return array;
}

}  // namespace moe_router::python
