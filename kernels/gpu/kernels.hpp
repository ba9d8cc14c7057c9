// Every kernel, for the backends that compile them ahead of time and launch them by number.
#pragma once

#include "gpu/gate/repack.hpp"
#include "gpu/queue.hpp"
#include "gpu/select/kernel.hpp"

namespace moe_router::simt {

template <Kind kKind, int... kKeys>
using SelectSizes = KernelList<Select<kKeys, kKind>...>;

template <Kind kKind>
using FullSizes = SelectSizes<kKind, 2, 4, 8, 12, 16>;

using AllSelectKernels = decltype(SelectSizes<Kind::kAny, 2, 4, 8, 16, 32, kGeneral>{} +
                                  FullSizes<Kind::kBiasedSigmoid>{} +
                                  FullSizes<Kind::kRenormalizedSoftmax>{});

using AllKernels = decltype(AllSelectKernels{} + KernelList<Repack>{});

}  // namespace moe_router::simt
