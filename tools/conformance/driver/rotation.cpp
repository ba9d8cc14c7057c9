#include "driver/rotation.hpp"

#include "moe_router/kit/floats.hpp"

namespace moe_router::conformance {

Rotation::Rotation(const moer_route_args& pool, int64_t tokens)
    : args_(pool), tokens_(tokens), pool_rows_(pool.weights->shape[0]) {
  if (tokens > pool_rows_) {
    throw Error(MOER_INVALID_ARGUMENT, "a call of " + std::to_string(tokens) +
                                           " rows can't rotate through " +
                                           std::to_string(pool_rows_));
  }
  for (size_t i = 0; i < views_.size(); ++i) {
    const auto& row = kit::kRouteTensors[i];
    if (pool.*row.member == nullptr || row.rows != kit::Dim::kTokens) continue;
    moer_tensor& view = views_[i] = *(pool.*row.member);
    view.shape[0] = tokens;
    args_.*row.member = &view;
    if (row.is_written()) continue;
    moving_.push_back(
        {&view, static_cast<std::byte*>(view.data), view.row_stride * kit::size_of(view.dtype)});
  }
}

}  // namespace moe_router::conformance
