// What a call needs from an array library: where an array's elements are, and new arrays.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <boost/container/static_vector.hpp>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>

#include "gil.hpp"
#include "moe_router/kit/dtypes.hpp"
#include "moe_router/router.hpp"
#include "openmp.hpp"

namespace moe_router::python {

namespace nb = nanobind;

inline constexpr size_t kMaxRank = 8;

// glibc maps a block this large afresh each time.
inline constexpr int64_t kAlwaysMapped = int64_t{32} << 20;

// Sizes or strides, without an allocation. An output may have one more than its input.
struct Extents : boost::container::static_vector<int64_t, kMaxRank + 1> {
  using static_vector::static_vector;

  [[nodiscard]] int64_t product() const {
    return std::accumulate(begin(), end(), int64_t{1}, std::multiplies{});
  }
  [[nodiscard]] Extents contiguous_strides() const;
  [[nodiscard]] nb::tuple tuple() const;
  [[nodiscard]] std::string text() const;
};

// Types that the ABI lacks, but that may hold one of its own.
inline constexpr moer_dtype kUint8 = -1;
inline constexpr moer_dtype kInt8 = -2;

struct Layout {
  void* data = nullptr;
  moer_dtype dtype = 0;  // 0 for any other type that the ABI lacks
  Extents shape{};
  Extents strides{};   // in elements
  bool native = true;  // the memory holds the values: aligned, in this byte order, not negated
  bool writable = true;
};

struct Allocation {
  nb::object array;
  void* data;
};

[[noreturn]] void refuse(const char* name, const std::string& reason);
[[noreturn]] void refuse_type(const char* name, nb::handle found, const std::string& wanted);
void check_rank(const char* name, size_t rank);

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
  [[nodiscard]] virtual Allocation empty(const Extents& shape, moer_dtype dtype) const = 0;
  // Comes before a call writes an output, whoever allocated it.
  virtual void expect_writing(const moer_tensor& /*output*/) const {}

  // Whether the library must see a call on these arrays, to trace or differentiate it.
  [[nodiscard]] virtual bool watches(std::span<const nb::handle> /*arrays*/) const { return false; }
  // Tells the library that we wrote to these behind its back.
  virtual void mark_written(std::span<const nb::handle> /*arrays*/) const {}
  // Comes before a call adds to the caller's counts. False if the library must see the call.
  [[nodiscard]] virtual bool begin_counting(nb::handle /*load*/) const { return true; }
  // Adds a vector of i32 to one of i32 or i64, atomically where its memory holds its values.
  void add_counts(nb::handle load, nb::handle counts) const;
  // Takes away a default device, which has no say in a call but slows every look at a tensor.
  // Gives an invalid object if there is none.
  [[nodiscard]] virtual nb::object pop_default_device() const { return {}; }
  virtual void push_default_device(nb::handle /*popped*/) const noexcept {}

  // Absent on a CPU.
  [[nodiscard]] virtual std::optional<moer_stream> stream() const { return std::nullopt; }
  // Whether the library has threads to lend, and how many.
  [[nodiscard]] virtual bool has_threads() const { return false; }
  [[nodiscard]] virtual Team team() const { return {}; }

  // Runs operations of the library itself, such as a copy, which may be long and use its threads.
  template <class Function>
  decltype(auto) perform(const Function& operations) const {
    const WithoutTeam alone(is_forked_thread() ? team() : Team{});
    return parking_at_exit(operations);
  }

 private:
  // `load += counts`, by the library.
  virtual void add(nb::handle load, nb::handle counts) const { nb::borrow(load) += counts; }
};

// Refuses an array of another library.
Layout layout_of(const Arrays& arrays, nb::handle array, const char* name);

std::shared_ptr<Arrays> numpy_arrays();

// `hooks` is a TorchHooks of _torch/arrays.py.
std::shared_ptr<Arrays> torch_arrays(nb::handle hooks);

// The type that has this name in a library's column of kit::kDtypes, or 0.
moer_dtype dtype_named(std::string_view name, const char* kit::DtypeRow::*library);
moer_dtype torch_dtype(nb::handle dtype);

// As Python's str gives it.
std::string str_of(nb::handle object);
nb::object interned(const char* text);

}  // namespace moe_router::python
