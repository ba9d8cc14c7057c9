#include "random_experts.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "cases/projection.hpp"
#include "moe_router/kit/contract.hpp"

namespace moe_router::cli {
namespace {

int64_t experts_of(const Router& router) { return kit::extent(kit::Dim::kIds, router.routing()); }

// Memory is overcommitted, so too large a layer would end the process without a word.
void check_fits_in_memory(const Router& router, const kit::WeightFormat& format, int64_t entries) {
  const kit::DtypeRow& type = kit::dtype_row(format.dtype);
  const double needed =
      3.0 * static_cast<double>(experts_of(router) * entries) * type.size / type.values;
  const auto installed = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (needed < installed || (router.backend_info().flags & MOER_INFO_HOST_MEMORY) == 0) return;
  throw std::runtime_error(
      fmt::format("the experts' weights take {:.1f} GB, but the machine has {:.1f}", needed / 1e9,
                  installed / 1e9));
}

}  // namespace

void ExpertsOptions::add_to(Options& options) {
  add_with(options, "--hidden",
           {integer("--experts", "I", "Also time gated experts of this intermediate size",
                    intermediate_size, 1, MOER_MAX_HIDDEN_SIZE)});
  add_with(options, "--experts",
           {choice("--weights", "FORMAT",
                   "The experts' format, such as bf16 (the default), fp8-block or mxfp4",
                   kit::kWeightFormats, format)});
}

RandomExperts::RandomExperts(const Router& router, const ExpertsOptions& options,
                             const moer_route_args& largest)
    : router_(router) {
  const auto [tokens, hidden] = largest.hidden_states->shape;
  const int64_t intermediate = options.intermediate_size;
  const kit::WeightFormat& format = *options.format;
  if (kit::dtype_row(format.dtype).values == 2 && (hidden % 2 != 0 || intermediate % 2 != 0)) {
    throw WrongCall(
        fmt::format("--weights {} needs --hidden and --experts to be even", format.name));
  }
  check_fits_in_memory(router, format, hidden * intermediate);
  args_.gate_proj = &(gate_ = add_projection(format, intermediate, hidden));
  args_.up_proj = &(up_ = add_projection(format, intermediate, hidden));
  args_.down_proj = &(down_ = add_projection(format, hidden, intermediate));
  args_.activation = MOER_ACTIVATION_SILU;

  const moer_dtype dtype = largest.hidden_states->dtype;
  const DeviceBuffer& output = memory_.emplace_back(router, tokens * hidden * kit::size_of(dtype));
  args_.output = &(output_ = matrix(output.data(), dtype, tokens, hidden));
  args_.workspace_size = workspace_size(largest);
  args_.workspace = memory_.emplace_back(router, args_.workspace_size).data();
}

void RandomExperts::run(const moer_route_args& routed) {
  take_tokens(routed);
  router_.experts(args_);
}

uint64_t RandomExperts::workspace_size(const moer_route_args& routed) {
  take_tokens(routed);
  return router_.workspace_for(args_).size;
}

void RandomExperts::take_tokens(const moer_route_args& routed) {
  args_.hidden_states = routed.hidden_states;
  args_.ids = routed.ids;
  args_.weights = routed.weights;
  output_.shape[0] = routed.ids->shape[0];
}

// Every expert gets its own copy of the same values, which are slow to draw.
moer_projection RandomExperts::add_projection(const kit::WeightFormat& format, int64_t outputs,
                                              int64_t inputs) {
  conformance::Projection one = conformance::dense_projection(format, 1, outputs, inputs);
  conformance::Random random(memory_.size());
  fill_expert(random, one, 0);
  const int64_t experts = experts_of(router_);
  auto projection = sized<moer_projection>();
  std::ranges::copy(one.block, projection.block);
  for (size_t part = 0; part < one.parts.size(); ++part) {
    if (!one.parts[part]) continue;
    const std::vector<unsigned char>& bytes = one.parts[part].memory.bytes;
    auto* data = static_cast<char*>(memory_.emplace_back(router_, experts * bytes.size()).data());
    for (int64_t expert = 0; expert < experts; ++expert) {
      detail::call(moer_device_copy, router_.get(), data + expert * bytes.size(), bytes.data(),
                   bytes.size(), MOER_COPY_TO_DEVICE, nullptr);
    }
    moer_stack& stack = projection.*kit::kProjectionParts[part].member = one.parts[part].view(data);
    stack.shape[0] = experts;
  }
  return projection;
}

}  // namespace moe_router::cli
