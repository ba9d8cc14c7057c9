#include "cpu_amx/matmul.hpp"

#include <array>

namespace moe_router::cpu_amx {
namespace {

// oneDNN's names for the layout of Panels, by width.
dnnl_format_tag_t tag_of(const cpu_gate::Panels& weight) {
  constexpr std::array kBf16{dnnl_BA16a16b2a, dnnl_BA16a32b2a, dnnl_BA16a48b2a, dnnl_BA16a64b2a};
  constexpr std::array kF32{dnnl_BA16a16b, dnnl_BA16a32b, dnnl_BA16a48b, dnnl_BA16a64b};
  return (weight.dtype == MOER_BF16 ? kBf16 : kF32).at(weight.width / kPanelLanes - 1);
}

Owned<dnnl_memory_desc> matrix(int64_t rows, int64_t columns, dnnl_data_type_t type,
                               dnnl_format_tag_t tag) {
  const OneDnn& api = OneDnn::get();
  const dnnl_dims_t shape = {rows, columns};
  return make("describe a matrix", api.memory_desc_destroy, api.memory_desc_create_with_tag, 2,
              shape, type, tag);
}

Owned<dnnl_primitive_attr> attributes() {
  const OneDnn& api = OneDnn::get();
  auto made = make("make attributes", api.primitive_attr_destroy, api.primitive_attr_create);
  check(api.primitive_attr_set_scratchpad_mode(made.get(), dnnl_scratchpad_mode_user),
        "take our scratch memory");
  // Or ONEDNN_DEFAULT_FPMATH_MODE, set for the engine's own oneDNN, would narrow f32 to bf16.
  check(api.primitive_attr_set_fpmath_mode(made.get(), dnnl_fpmath_mode_strict), "keep to f32");
  return made;
}

}  // namespace

std::optional<Matmul> Matmul::create(const cpu_gate::Panels& weight, int64_t rows, int64_t experts,
                                     std::string_view kernel) {
  const OneDnn& api = OneDnn::get();
  const dnnl_data_type_t type = weight.dtype == MOER_BF16 ? dnnl_bf16 : dnnl_f32;
  dnnl_primitive_desc_t found = nullptr;
  const dnnl_status_t status = api.matmul_primitive_desc_create(
      &found, api.engine, matrix(rows, weight.columns, type, dnnl_ab).get(),
      matrix(weight.columns, experts, type, tag_of(weight)).get(), nullptr,
      matrix(rows, experts, dnnl_f32, dnnl_ab).get(), attributes().get());
  if (status == dnnl_unimplemented) return std::nullopt;
  check(status, "plan the gate's product");
  Owned<dnnl_primitive_desc> description(found, api.primitive_desc_destroy);

  const char* name = nullptr;
  check(api.primitive_desc_query(found, dnnl_query_impl_info_str, 0, &name), "name its kernel");
  if (!std::string_view(name).starts_with(kernel)) return std::nullopt;
  return Matmul(rows, std::move(description));
}

Matmul::Matmul(int64_t rows, Owned<dnnl_primitive_desc> description)
    : rows_(rows),
      description_(std::move(description)),
      primitive_(make("compile the gate's product", api_->primitive_destroy, api_->primitive_create,
                      description_.get())) {}

const_dnnl_memory_desc_t Matmul::layout(dnnl_query_t operand) const {
  return api_->primitive_desc_query_md(description_.get(), operand, 0);
}

int64_t Matmul::scratch_size() const {
  return static_cast<int64_t>(api_->memory_desc_get_size(layout(dnnl_query_scratchpad_md)));
}

void Matmul::run(const void* hidden, const void* panels, float* logits, void* scratch) const {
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
  check(api_->primitive_execute(primitive_.get(), stream.get(), arguments.size(), arguments.data()),
        "multiply");
}

}  // namespace moe_router::cpu_amx
