#pragma once

namespace moe_router::test {

// A kernel that takes and does nothing: the floor under any launch's time.
const void* empty_kernel();

}  // namespace moe_router::test
