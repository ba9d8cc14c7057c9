#include "empty_kernel.hpp"

namespace moe_router::test {
namespace {

__global__ void nothing() {}

}  // namespace

const void* empty_kernel() { return reinterpret_cast<const void*>(&nothing); }

}  // namespace moe_router::test
