// What a tracer asks of the contract. None of it needs a device.
#pragma once

#include "array_router.hpp"

namespace moe_router::python {

// {operation: {tensor: "input", "output" or "counts"}}, in the rows' order.
nb::dict list_tensors();

// {tensor: (dtype, shape)}. The dtype is a new output's, and empty for that of the first input. A
// dimension is a size where the settings and options fix it, and otherwise its letter.
nb::object list_shapes(const Config& config, std::string_view operation, const nb::dict& options);

// Refuses what a real call with such types and shapes would. An array is any object with a `dtype`
// and a `shape`.
// Without an open `router`, what it serves goes unchecked.
void check_traced(const Config& config, const Request& request, const ArrayRouter* router);

}  // namespace moe_router::python
