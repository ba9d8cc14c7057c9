// What a call needs from an array library: where an array's elements are, and new arrays.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "moe_router/router.hpp"
#include "openmp.hpp"

namespace moe_router::python {

namespace nb = nanobind;

struct Layout {
  void* data = nullptr;
  moer_dtype dtype = 0;  // 0 for a type that the ABI lacks
  int rank = 0;          // shape and strides are left alone above 2
  std::array<int64_t, 2> shape{1, 1};
  std::array<int64_t, 2> strides{1, 1};  // in elements
  bool native = true;                    // aligned, and in this CPU's byte order
  bool writable = true;
};

struct Allocation {
  nb::object array;
  void* data;
};

// A tensor whose values are not simply in its memory: a meta, sparse or wrapped one.
class OpaqueTensor : public Error {
 public:
  explicit OpaqueTensor(const char* name)
      : Error(MOER_INVALID_ARGUMENT,
              std::string(name) + " is not a dense tensor with memory of its own") {}
};

// One array library on one device. Every call needs the GIL.
class Arrays {
 public:
  virtual ~Arrays() = default;

  // Such as "a NumPy array".
  [[nodiscard]] virtual const char* noun() const = 0;
  [[nodiscard]] virtual bool holds(nb::handle object) const = 0;
  [[nodiscard]] virtual Layout layout(nb::handle array, const char* name) const = 0;
  // A copy that the ABI can describe.
  [[nodiscard]] virtual nb::object compact(nb::handle array) const = 0;
  [[nodiscard]] virtual Allocation empty(std::span<const int64_t> shape,
                                         moer_dtype dtype) const = 0;

  // Whether the library must see a call on these arrays, to trace or differentiate it.
  [[nodiscard]] virtual bool watches(std::span<const nb::handle> /*arrays*/,
                                     bool /*gate_requires_grad*/) const {
    return false;
  }
  // Absent on a CPU.
  [[nodiscard]] virtual std::optional<moer_stream> stream() const { return std::nullopt; }
  // Absent where the library has no threads to lend.
  [[nodiscard]] virtual std::optional<Team> team() const { return std::nullopt; }
};

std::shared_ptr<Arrays> numpy_arrays();

// `hooks` is a TorchHooks of _torch_arrays.py.
std::shared_ptr<Arrays> torch_arrays(nb::handle hooks);

// The names that NumPy and torch share, indexed by moer_dtype.
inline constexpr std::array kDtypeNames{"",      "float32", "bfloat16", "float16",
                                        "int32", "int64",   "bool"};

nb::tuple shape_tuple(std::span<const int64_t> sizes);

// An array as the ABI sees it, which is a copy only if the ABI can't describe its layout.
class Borrowed {
 public:
  enum class Access { kRead, kAdd };

  // Gives NULL for None. The result lives as long as this object and the array.
  const moer_tensor* take(const Arrays& arrays, nb::handle array, const char* name,
                          Access access = Access::kRead);
  // Carries what a call added to a copy over to the array.
  void write_back(nb::handle array) const;

 private:
  moer_tensor tensor_;
  nb::object copy_;
};

}  // namespace moe_router::python
