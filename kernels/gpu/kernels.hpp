// Every kernel, for the backends that compile them ahead of time and launch them by number.
#pragma once

#include "gpu/arithmetic.hpp"
#include "gpu/dispatch/few_slots.hpp"
#include "gpu/dispatch/plan.hpp"
#include "gpu/dispatch/rows.hpp"
#include "gpu/gate/decode_gemm.hpp"
#include "gpu/gate/gemm.hpp"
#include "gpu/gate/repack.hpp"
#include "gpu/gate/sums.hpp"
#include "gpu/queue.hpp"
#include "gpu/select/kernel.hpp"

namespace moe_router::simt {

template <Kind kKind, int... kKeys>
using SelectSizes = KernelList<Select<kKeys, kKind>...>;

template <Kind kKind>
using FullSizes = SelectSizes<kKind, 2, 4, 8, 12, 16, 28>;

using AllSelectKernels = decltype(SelectSizes<Kind::kAny, 2, 4, 8, 16, 32, kGeneral>{} +
                                  FullSizes<Kind::kBiasedSigmoid>{} +
                                  FullSizes<Kind::kRenormalizedSoftmax>{});

using GateKernels = KernelList<Repack, FewTokensDecodeGemm, SomeTokensDecodeGemm, FewTokensGemm,
                               SomeTokensGemm, ManyTokensGemm, FinishLogits>;
using PlanKernels = KernelList<PlanFewSlots, CountTiles, SortTiles>;

using AllKernels = decltype(AllSelectKernels{} + GateKernels{} + PlanKernels{} +
                            KernelList<Permute, Combine, SampleArithmetic>{});

}  // namespace moe_router::simt
