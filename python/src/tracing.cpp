#include "tracing.hpp"

#include "call.hpp"

namespace moe_router::python {

nb::dict list_tensors() {
  nb::dict operations;
  any_operation([&]<class Args>(const Args& /*blank*/) {
    nb::dict roles;
    for (const auto& row : kit::Operation<Args>::kTensors) {
      roles[row.name] = !row.is_written()                ? "input"
                        : row.role == kit::Role::kCounts ? "counts"
                                                         : "output";
    }
    if constexpr (HasExtraInput<Args>) roles[Binding<Args>::kExtraInput.name] = "input";
    operations[Binding<Args>::kName.data()] = roles;
    return false;
  });
  return operations;
}

nb::object list_shapes(const Config& config, std::string_view operation, const nb::dict& options) {
  const moer_routing routing = config.routing();
  const Options parsed = parse_options(options);
  return with_operation(operation, [&]<class Args>(const Args& /*blank*/) {
    checks::Sizes sizes(routing);
    if constexpr (std::is_same_v<Args, moer_plan_args>) {
      sizes.fix(kit::Dim::kPlanExperts, parsed.num_experts.value_or(sizes[kit::Dim::kIds]));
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
    const moer_uses uses = kit::uses_of(call.fill(traced_arrays()));
    // A backend that can't read a gate in place gets a copy.
    if (router != nullptr) router->router().require(uses & ~MOER_USE_GATE_IN_PLACE);
    return nb::none();
  });
}

}  // namespace moe_router::python
