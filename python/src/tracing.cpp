#include "tracing.hpp"

#include "call.hpp"

namespace moe_router::python {
namespace {

// A tracer's tensors have no memory, but are checked by the same code as real ones.
class TracedArrays final : public Arrays {
 public:
  [[nodiscard]] const char* noun() const override { return "a traced tensor"; }
  [[nodiscard]] bool holds(nb::handle /*object*/) const override { return true; }

  [[nodiscard]] Layout layout(nb::handle array, const char* name) const override {
    Layout layout{.dtype = torch_dtype(array.attr("dtype"))};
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

nb::dict list_tensors() {
  nb::dict operations;
  kit::for_each_operation([&]<class Args>(const Args& /*blank*/) {
    nb::dict roles;
    for (const auto& row : kit::Operation<Args>::kTensors) {
      roles[row.name] = !row.is_written()                ? "input"
                        : row.role == kit::Role::kCounts ? "counts"
                                                         : "output";
    }
    for (const std::string_view name : Binding<Args>::kExtraInputs) roles[name.data()] = "input";
    operations[kit::Operation<Args>::kName] = roles;
  });
  return operations;
}

nb::object list_shapes(const Config& config, std::string_view operation, const nb::dict& options) {
  const moer_routing routing = config.routing();
  return with_operation(operation, [&]<class Args>(const Args& /*blank*/) {
    const Options parsed(options, Binding<Args>::kOptions);
    checks::Sizes sizes(routing);
    if constexpr (std::is_same_v<Args, moer_plan_args>) {
      sizes.fix(kit::Dim::kPlanExperts,
                parsed.integer("num_experts").value_or(sizes[kit::Dim::kIds]));
      sizes.fix(kit::Dim::kRunEdges, sizes[kit::Dim::kPlanExperts] + 1);
    }
    nb::dict shapes;
    for (const auto& row : kit::Operation<Args>::kTensors) {
      nb::list shape;
      for (const kit::Dim dim : {row.rows, row.columns}) {
        if (dim == kit::Dim::kNone) continue;
        const int64_t size = sizes[dim];
        shape.append(size == kit::kAnySize ? nb::cast(kit::letter(dim, routing)) : nb::cast(size));
      }
      const moer_dtype dtype = output_dtype(row, parsed);
      shapes[row.name] = nb::make_tuple(dtype == 0 ? "" : kit::dtype_row(dtype).torch, shape);
    }
    return shapes;
  });
}

void check_traced(const Config& config, const Request& request, const ArrayRouter* router) {
  const moer_routing routing = config.routing();
  with_operation(request.operation, [&]<class Args>(const Args& /*blank*/) {
    Call<Args> call(request, routing);
    const Args& args = call.fill(TracedArrays());
    checks::check_shapes(routing, args);
    // A backend that can't read a gate in place gets a copy.
    if (router != nullptr) router->router().require(kit::uses_of(args) & ~MOER_USE_GATE_IN_PLACE);
    return nb::none();
  });
}

}  // namespace moe_router::python
