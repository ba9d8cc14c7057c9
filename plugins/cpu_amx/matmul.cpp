#include "cpu_amx/matmul.hpp"

#include <array>
#include <atomic>

namespace moe_router::cpu_amx {
namespace {

constexpr std::array<int64_t, 11> kRowCounts{8, 16, 32, 48, 64, 96, 128, 160, 192, 224, kMaxRows};

// The family of kernels that read packed panels in place. The others are far slower than ours.
constexpr std::string_view kFastKernels = "brg";

// oneDNN's names for the layout of bf16 Panels, by width.
constexpr std::array kPanelTags{dnnl_BA16a16b2a, dnnl_BA16a32b2a, dnnl_BA16a48b2a, dnnl_BA16a64b2a};

Owned<dnnl_memory_desc> matrix(const OneDnn& api, int64_t rows, int64_t columns,
                               dnnl_data_type_t type, dnnl_format_tag_t tag) {
  const dnnl_dims_t shape = {rows, columns};
  return make("describe a matrix", api.memory_desc_destroy, api.memory_desc_create_with_tag, 2,
              shape, type, tag);
}

Owned<dnnl_primitive_attr> attributes(const OneDnn& api) {
  auto made = make("make attributes", api.primitive_attr_destroy, api.primitive_attr_create);
  check(api.primitive_attr_set_scratchpad_mode(made.get(), dnnl_scratchpad_mode_user),
        "take our scratch memory");
  return made;
}

}  // namespace

std::optional<Matmul> Matmul::compile(int64_t rows, const MatmulShape& shape) {
  const OneDnn& api = OneDnn::get();
  const CompileGuard guard;
  const dnnl_format_tag_t tag = kPanelTags.at(shape.width / kPanelLanes - 1);
  dnnl_primitive_desc_t found = nullptr;
  const dnnl_status_t status = api.matmul_primitive_desc_create(
      &found, api.engine, matrix(api, rows, shape.columns, dnnl_bf16, dnnl_ab).get(),
      matrix(api, shape.columns, shape.experts, dnnl_bf16, tag).get(), nullptr,
      matrix(api, rows, shape.experts, dnnl_f32, dnnl_ab).get(), attributes(api).get());
  if (status == dnnl_unimplemented) return std::nullopt;
  check(status, "plan the gate's product");
  Owned<dnnl_primitive_desc> description(found, api.primitive_desc_destroy);

  const char* name = nullptr;
  check(api.primitive_desc_query(found, dnnl_query_impl_info_str, 0, &name), "name its kernel");
  if (!std::string_view(name).starts_with(kFastKernels)) return std::nullopt;
  return Matmul(api, rows, std::move(description));
}

Matmul::Matmul(const OneDnn& api, int64_t rows, Owned<dnnl_primitive_desc> description)
    : api_(&api),
      rows_(rows),
      description_(std::move(description)),
      primitive_(make("compile the gate's product", api.primitive_destroy, api.primitive_create,
                      description_.get())) {}

const_dnnl_memory_desc_t Matmul::layout(dnnl_query_t operand) const {
  return api_->primitive_desc_query_md(description_.get(), operand, 0);
}

int64_t Matmul::scratch_size() const {
  return static_cast<int64_t>(api_->memory_desc_get_size(layout(dnnl_query_scratchpad_md)));
}

bool Matmul::run(const void* hidden, const void* panels, float* logits,
                 void* scratch) const noexcept try {
  require_heap_for_call();
  const auto wrap = [this](dnnl_query_t operand, const void* data) {
    return make("wrap a matrix", api_->memory_destroy, api_->memory_create, layout(operand),
                api_->engine, const_cast<void*>(data));
  };
  const std::array memory{wrap(dnnl_query_src_md, hidden), wrap(dnnl_query_weights_md, panels),
                          wrap(dnnl_query_dst_md, logits), wrap(dnnl_query_scratchpad_md, scratch)};
  const std::array<dnnl_exec_arg_t, 4> arguments{{{DNNL_ARG_SRC, memory[0].get()},
                                                  {DNNL_ARG_WEIGHTS, memory[1].get()},
                                                  {DNNL_ARG_DST, memory[2].get()},
                                                  {DNNL_ARG_SCRATCHPAD, memory[3].get()}}};
  // On a CPU a stream holds no queue: the product is done when execute returns.
  const auto stream = make("make a stream", api_->stream_destroy, api_->stream_create, api_->engine,
                           dnnl_stream_in_order);
  return api_->primitive_execute(primitive_.get(), stream.get(), arguments.size(),
                                 arguments.data()) == dnnl_success;
} catch (const std::exception&) {
  return false;
}

void run_first_product() {
  static constinit std::atomic<bool> done;
  if (done) return;
  constexpr MatmulShape kShape{1024, gemm::kMaxPanelWidth, gemm::kMaxPanelWidth};
  const std::optional<Matmul> matmul = Matmul::compile(kRowUnit, kShape);
  if (!matmul) return;
  const std::vector<uint16_t> zeros(kShape.columns * std::max(kRowUnit, kShape.experts));
  std::vector<float> logits(kRowUnit * kShape.experts);
  std::vector<std::byte> scratch(matmul->scratch_size());
  const CompileGuard guard;
  if (!matmul->run(zeros.data(), zeros.data(), logits.data(), scratch.data())) {
    throw Error(MOER_UNAVAILABLE, "oneDNN could not run a first product");
  }
  done = true;
}

Matmuls::Matmuls(const MatrixUnit& unit, const MatmulShape& shape, int64_t min_rows,
                 int64_t max_rows)
    : unit_(unit), shape_(shape) {
  for (const int64_t rows : kRowCounts) {
    const int64_t products = rows * shape.columns * shape.experts;
    if (rows < min_rows || rows > max_rows || unit.cost(products) >= products) continue;
    std::optional<Matmul> matmul = Matmul::compile(rows, shape);
    if (!matmul) continue;
    scratch_size_ =
        std::max(scratch_size_, kit::round_up(matmul->scratch_size(), gemm::kCacheLine));
    by_rows_.push_back(std::move(*matmul));
  }
}

const Matmul* Matmuls::holding(int64_t rows) const {
  const auto found = std::ranges::lower_bound(by_rows_, rows, {}, &Matmul::rows);
  return found == by_rows_.end() ? nullptr : &*found;
}

int64_t Matmuls::padded_rows(int64_t rows) const {
  if (const Matmul* matmul = holding(rows)) return matmul->rows();
  return by_rows_.empty() ? 0 : by_rows_.back().rows();
}

}  // namespace moe_router::cpu_amx
