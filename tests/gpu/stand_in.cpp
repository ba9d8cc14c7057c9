#include "gpu/stand_in.hpp"

#include "gpu/route.hpp"
#include "moe_router/kit/float_mode.hpp"

namespace moe_router::test {
namespace {

template <int kWidth>
void run_rows(const simt::Job& job, simt::Kind kind) {
  void (*route_row)(const StandInWarp<kWidth>&, const simt::Job&, int64_t) = nullptr;
  simt::with_kernel(job.plan, kind, [&](auto kernel) {
    route_row = simt::route_row<decltype(kernel), StandInWarp<kWidth>>;
  });
  Lanes lanes(kWidth, job.plan.scratch_words);
  for (int64_t row = 0; row < job.rows; ++row) {
    lanes.run([&](int lane) { route_row({lanes, lane}, job, row); });
  }
}

}  // namespace

void run_on_stand_in(int width, const simt::Job& job, simt::Kind kind) {
  const kit::StandardFloatMode mode;
  (width == 16 ? run_rows<16> : run_rows<32>)(job, kind);
}

}  // namespace moe_router::test
