// moe_router._native. _native.pyi gives its signatures.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "array_router.hpp"
#include "outputs.hpp"

namespace moe_router::python {
namespace {

void raise_in_python(const std::exception_ptr& failure, void* /*payload*/) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    const nb::object raised = nb::module_::import_("moe_router._errors")
                                  .attr("from_status")(error.status(), nb::bytes(error.what()));
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

Request make_request(const nb::tuple& inputs, const PreparedGate* gate, std::string_view emit,
                     bool i64_ids) {
  if (inputs.size() != kInputCount) throw nb::type_error("inputs has the wrong length");
  Request request{{}, gate, emit, i64_ids};
  std::copy(inputs.begin(), inputs.end(), request.inputs.begin());
  return request;
}

nb::list list_outputs(const Config& config, std::string_view emit, bool i64_ids) {
  const Outputs outputs(config.routing(), emit, i64_ids);
  nb::list listed;
  for (const Output& output : outputs.list()) {
    listed.append(nb::make_tuple(kDtypeNames[output.dtype], output.per_token, output.width));
  }
  return listed;
}

void bind_config(nb::module_& module) {
  constexpr auto kSelf = nb::rv_policy::none;
  nb::class_<Config>(module, "Config")
      .def(nb::init<>())
      .def("load", &Config::load, kSelf)
      .def("parse", &Config::parse, kSelf)
      .def("parse_model", &Config::parse_model, kSelf)
      .def("add_plugin_dir", &Config::add_plugin_dir, kSelf)
      .def("describe", &Config::describe)
      .def("list_backends", &Config::list_backends)
      .def("outputs", list_outputs);
}

void bind_router(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<PreparedGate>(module, "Gate").def_rw("requires_grad", &PreparedGate::requires_grad);
  nb::class_<ArrayRouter>(module, "Router", nb::is_weak_referenceable())
      .def(nb::init<const Config&, nb::callable, const Arrays*>(), nb::arg(), nb::arg(), any)
      .def("borrow_threads", &ArrayRouter::borrow_threads)
      .def("describe", [](const ArrayRouter& self) { return self.router().describe(); })
      .def(
          "try_route",
          [](ArrayRouter& self, const nb::tuple& inputs, const PreparedGate* gate,
             std::string_view emit,
             bool i64_ids) { return self.try_route(make_request(inputs, gate, emit, i64_ids)); },
          nb::arg(), any, nb::arg(), nb::arg())
      .def(
          "route",
          [](ArrayRouter& self, const nb::tuple& inputs, const PreparedGate* gate,
             std::string_view emit,
             bool i64_ids) { return self.route(make_request(inputs, gate, emit, i64_ids)); },
          nb::arg(), any, nb::arg(), nb::arg())
      .def("prepare_gate", &ArrayRouter::prepare_gate, any, any)
      .def("refresh_gate", &ArrayRouter::refresh_gate, nb::arg(), any, any);
}

}  // namespace
}  // namespace moe_router::python

NB_MODULE(_native, module) {
  using namespace moe_router::python;
  // Routers in torch's caches outlive the module, by design.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_in_python);
  module.def("version", moer_version);
  const nb::class_<Arrays> arrays(module, "Arrays");
  module.def("numpy_arrays", numpy_arrays);
  module.def("torch_arrays", torch_arrays);
  bind_config(module);
  bind_router(module);
}
