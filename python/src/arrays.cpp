#include "arrays.hpp"

#include <atomic>

namespace moe_router::python {

Extents Extents::contiguous_strides() const {
  Extents strides = *this;
  int64_t stride = 1;
  for (size_t axis = size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>((*this)[axis], 1);
  }
  return strides;
}

nb::tuple Extents::tuple() const {
  nb::tuple_builder sizes(size());
  for (const int64_t extent : *this) sizes.put(nb::int_(extent));
  return sizes.commit();
}

std::string Extents::text() const { return str_of(nb::list(nb::handle(tuple()))); }

void Arrays::add_counts(nb::handle load, nb::handle counts) const {
  const Layout to = layout(load, "expert_load");
  if (stream() || !to.native) return perform([&] { add(load, counts); });
  const Layout from = layout(counts, "counts");
  if (!kit::holds(kit::kIndex, to.dtype) || from.dtype != MOER_I32 || to.shape.size() > 1 ||
      from.shape.size() != 1 || to.shape.product() != from.shape[0]) {
    refuse("expert_load", "has shape " + to.shape.text() + ", wanted integers like the counts, " +
                              from.shape.text());
  }
  const auto add_to = [&]<class Count>(Count* sums) {
    for (int64_t at = 0; at < from.shape[0]; ++at) {
      const int32_t count = static_cast<const int32_t*>(from.data)[at * from.strides[0]];
      if (count != 0) std::atomic_ref(sums[at * to.strides[0]]) += count;
    }
  };
  if (to.dtype == MOER_I64) return add_to(static_cast<int64_t*>(to.data));
  add_to(static_cast<int32_t*>(to.data));
}

void refuse(const char* name, const std::string& reason) {
  throw Error(MOER_INVALID_ARGUMENT, std::string(name) + " " + reason);
}

void refuse_type(const char* name, nb::handle found, const std::string& wanted) {
  throw nb::type_error(
      (std::string(name) + " is of type " + nb::inst_name(found).c_str() + ", wanted " + wanted)
          .c_str());
}

Layout layout_of(const Arrays& arrays, nb::handle array, const char* name) {
  if (!arrays.holds(array)) {
    refuse_type(name, array, std::string(arrays.noun()) + " like the first tensor");
  }
  return arrays.layout(array, name);
}

void check_rank(const char* name, size_t rank) {
  if (rank <= kMaxRank) return;
  refuse(name,
         "has " + std::to_string(rank) + " dimensions, wanted at most " + std::to_string(kMaxRank));
}

moer_dtype dtype_named(std::string_view name, const char* kit::DtypeRow::*library) {
  if (name == "uint8") return kUint8;
  if (name == "int8") return kInt8;
  const auto* row = std::ranges::find(kit::kDtypes, name, library);
  return row == kit::kDtypes.end() ? 0 : row->dtype;
}

moer_dtype torch_dtype(nb::handle dtype) {
  const std::string text = str_of(dtype);
  return dtype_named(text.substr(text.find('.') + 1), &kit::DtypeRow::torch);
}

std::string str_of(nb::handle object) { return nb::str(object).c_str(); }

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

}  // namespace moe_router::python
