// `route --output`.
#pragma once

#include <string>

#include "checkpoint/tensor.hpp"

namespace moe_router::cli {

// Throws a WrongCall for "-" on a terminal.
void check_output(const std::string& path);

// "-" is standard output. A file is replaced in one step: neither a failure nor a signal such as
// Ctrl-C leaves a part of one behind.
void write_output(const std::string& path, const checkpoint::Tensors& tensors);

}  // namespace moe_router::cli
