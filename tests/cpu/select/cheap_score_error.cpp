#include "cheap_score_error.hpp"

#include <limits>

#include "cpu/select/cheap_score.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {
namespace {

template <class Cheap>
float error_of(FloatRun run) {
  const hn::ScalableTag<uint32_t> words;
  const auto offsets = hn::Mul(hn::Iota(words, 0), hn::Set(words, run.step));
  const Floats infinity = hn::Set(kFloats, std::numeric_limits<float>::infinity());
  Floats worst = hn::Zero(kFloats);
  for (uint64_t start = run.first; start <= run.last;) {
    Bundle z;
    for (Floats& part : z.part) {
      part = hn::BitCast(kFloats, hn::Add(hn::Set(words, static_cast<uint32_t>(start)), offsets));
      start += uint64_t{run.step} * kLanes;
    }
    const Bundle estimates = Cheap::plus(z, BundleLanes::all(-Cheap::kShift));
    for (int i = 0; i < kBundled; ++i) {
      const Floats exact = hn::Mul(Cheap::exact(z.part[i]), hn::Set(kFloats, Cheap::kScale));
      const Floats bound = mul_add(exact, hn::Set(kFloats, Cheap::kRelativeError),
                                   hn::Set(kFloats, Cheap::kAbsoluteError));
      const Floats share = hn::Div(hn::Abs(hn::Sub(estimates.part[i], exact)), bound);
      worst = hn::Max(worst, hn::IfThenElse(hn::Eq(share, share), share, infinity));
    }
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, worst));
}

}  // namespace

float cheap_score_error(moer_scoring_func scoring_func, FloatRun run) {
  return scoring_func == MOER_SCORING_SIGMOID ? error_of<CheapSigmoid>(run)
                                              : error_of<CheapSqrtSoftplus>(run);
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
