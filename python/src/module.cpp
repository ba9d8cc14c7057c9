// moe_router._native. _native.pyi gives its signatures.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "array_router.hpp"
#include "gil.hpp"
#include "tracing.hpp"

namespace moe_router::python {
namespace {

void raise_in_python(const std::exception_ptr& failure, void* /*payload*/) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    const nb::object raised = parking_at_exit([&] {
      return nb::module_::import_("moe_router._errors")
          .attr("from_status")(error.status(), nb::bytes(error.what()));
    });
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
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
      .def("shapes", list_shapes)
      .def(
          "check",
          [](const Config& self, std::string_view operation, const nb::dict& inputs,
             const nb::dict& options, const nb::dict& outputs, const ArrayRouter* router) {
            check_traced(self, {operation, inputs, options, outputs}, router);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

void bind_router(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<GateCopy>(module, "Gate")
      .def_ro("weight", &GateCopy::weight)
      .def_ro("bias", &GateCopy::bias)
      .def_rw("requires_grad", &GateCopy::requires_grad);
  nb::class_<ArrayRouter>(module, "Router", nb::is_weak_referenceable())
      .def(nb::init<const Config&, nb::callable, const Arrays*>(), nb::arg(), nb::arg(), any)
      .def("has_host_memory", &ArrayRouter::has_host_memory)
      .def("serves", &ArrayRouter::serves)
      .def("borrow_threads", &ArrayRouter::borrow_threads)
      .def("describe", [](const ArrayRouter& self) { return self.router().describe(); })
      .def("call",
           [](ArrayRouter& self, std::string_view operation, const nb::dict& inputs,
              const nb::dict& options, const nb::dict& outputs) {
             return self.call({operation, inputs, options, outputs}, false);
           })
      .def(
          "try_call",
          [](ArrayRouter& self, std::string_view operation, const nb::dict& inputs,
             const nb::dict& options, const nb::dict& outputs, nb::handle gate) {
            return self.call({operation, inputs, options, outputs,
                              gate.is_none() ? nullptr : nb::cast<const GateCopy*>(gate)},
                             true);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), any)
      .def("prepare_gate", &ArrayRouter::prepare_gate, any, any, nb::arg(), nb::keep_alive<0, 1>())
      .def("refresh_gate", &ArrayRouter::refresh_gate, nb::arg(), any, any, nb::arg());
}

}  // namespace
}  // namespace moe_router::python

NB_MODULE(_native, module) {
  using namespace moe_router::python;
  // Routers in torch's caches outlive the module, by design.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_in_python);
  module.def("version", moer_version);
  module.def("pause_other_threads", pause_other_threads);
  module.attr("TENSORS") = list_tensors();
  nb::class_<Arrays>(module, "Arrays").def("add_counts", &Arrays::add_counts);
  module.def("numpy_arrays", numpy_arrays);
  module.def("torch_arrays", torch_arrays);
  bind_config(module);
  bind_router(module);
}
