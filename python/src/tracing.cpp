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
    operations[Binding<Args>::kName.data()] = roles;
    return false;
  });
  return operations;
}

nb::object list_shapes(const Config& config, std::string_view operation, const nb::dict& options) {
  const moer_routing routing = config.routing();
  const Options parsed = parse_options(options);
  return with_operation(operation, [&]<class Args>(const Args& /*blank*/) {
    nb::dict shapes;
    for (const auto& row : kit::Operation<Args>::kTensors) {
      nb::list shape;
      for (const kit::Dim dim : {row.rows, row.columns}) {
        if (dim == kit::Dim::kNone) continue;
        const int64_t size = kit::extent(dim, routing);
        shape.append(size == kit::kAnySize ? nb::cast(kit::letter(dim, routing)) : nb::cast(size));
      }
      shapes[row.name] = nb::make_tuple(kit::dtype_row(output_dtype(row, parsed)).python, shape);
    }
    return shapes;
  });
}

void check_traced(const Config& config, const Request& request) {
  const moer_routing routing = config.routing();
  with_operation(request.operation, [&]<class Args>(const Args& /*blank*/) {
    Call<Args> call(request);
    Args& args = call.fill(traced_arrays(), routing);
    kit::Sizes gate(routing);
    if (call.gate_weight() != nullptr) {
      gate.check("gate_weight", *call.gate_weight(), kit::kFloat, kit::Dim::kLogits,
                 kit::Dim::kHidden);
      if (call.gate_bias() != nullptr) {
        gate.check("gate_bias", *call.gate_bias(), kit::kFloat, kit::Dim::kLogits);
      }
      args.gate = reinterpret_cast<const moer_gate*>(&gate);  // only compared with NULL
    }
    kit::check_shapes(routing, args, gate[kit::Dim::kHidden]);
    return nb::none();
  });
}

}  // namespace moe_router::python
