// What a tracer asks of the contract. None of it needs a device.
#pragma once

#include "request.hpp"

namespace moe_router::python {

// {operation: {tensor: "input", "output" or "counts"}}, in the rows' order.
nb::dict list_tensors();

// {tensor: (dtype, shape)}. The dtype is a new output's. A dimension is a size where the settings
// fix it, and otherwise its letter.
nb::object list_shapes(const Config& config, std::string_view operation, const nb::dict& options);

// Refuses what a real call with such types and shapes would. The arrays are traced_arrays().
void check_traced(const Config& config, const Request& request);

}  // namespace moe_router::python
