// Sizes and offsets on 64-bit targets. A struct may gain fields at its end; no offset may change.
#include <doctest/doctest.h>

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>

#include "moe_router/plugin.h"

namespace {

struct Field {
  std::string_view name;
  size_t offset;
  size_t size;
  size_t released_offset;
};

void check_layout(std::string_view name, size_t size, size_t released_size,
                  std::initializer_list<Field> fields) {
  INFO(std::string(name));
  size_t end = 0;
  for (const Field& field : fields) {
    INFO(std::string(field.name));
    CHECK(field.offset == field.released_offset);
    CHECK_MESSAGE(field.offset == end, "implicit padding comes before it");
    end = field.offset + field.size;
  }
  CHECK(size == released_size);
  CHECK_MESSAGE(size == end, "padding, or a field that is not listed, comes last");
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-sizeof-expression)
#define AT(field, offset) \
  Field { #field, offsetof(Struct, field), sizeof(Struct::field), offset }
#define LAYOUT(type, size, ...)                               \
  do {                                                        \
    using Struct = type;                                      \
    check_layout(#type, sizeof(Struct), size, {__VA_ARGS__}); \
  } while (false)

TEST_CASE("every struct keeps its size and offsets, and has no implicit padding") {
  LAYOUT(moer_error, 24, AT(struct_size, 0), AT(message, 8), AT(capacity, 16));
  LAYOUT(moer_tensor, 48, AT(struct_size, 0), AT(data, 8), AT(dtype, 16), AT(rank, 20),
         AT(shape, 24), AT(row_stride, 40));
  LAYOUT(moer_routing, 88, AT(struct_size, 0), AT(num_experts, 8), AT(top_k, 12),
         AT(scoring_func, 16), AT(renormalize, 20), AT(renormalize_epsilon, 24),
         AT(use_correction_bias, 28), AT(num_expert_group, 32), AT(topk_group, 36),
         AT(group_score, 40), AT(routed_scaling_factor, 44), AT(logit_softcap, 48),
         AT(num_fused_shared_experts, 52), AT(shared_expert_weight, 56),
         AT(num_physical_experts, 60), AT(replica_choice, 64), AT(padding_id, 68),
         AT(bias_target, 72), AT(shared_weight_func, 76), AT(jitter_epsilon, 80), AT(reserved, 84));
  LAYOUT(moer_stream, 24, AT(struct_size, 0), AT(kind, 8), AT(runtime_major, 12), AT(handle, 16));
  LAYOUT(moer_thread_pool, 32, AT(struct_size, 0), AT(context, 8), AT(parallel_for, 16),
         AT(num_workers, 24));
  LAYOUT(moer_gate_args, 32, AT(struct_size, 0), AT(gate_weight, 8), AT(gate_bias, 16),
         AT(stream, 24));
  LAYOUT(moer_workspace_args, 56, AT(struct_size, 0), AT(max_tokens, 8), AT(gate, 16), AT(pool, 24),
         AT(size, 32), AT(alignment, 40), AT(gate_weight, 48));
  LAYOUT(moer_route_args, 256, AT(struct_size, 0), AT(logits, 8), AT(hidden_states, 16),
         AT(gate, 24), AT(correction_bias, 32), AT(expert_scale, 40), AT(forced_ids, 48),
         AT(token_ids, 56), AT(token_to_experts, 64), AT(logical_to_physical, 72),
         AT(replica_count, 80), AT(num_valid_tokens, 88), AT(padding_mask, 96), AT(weights, 104),
         AT(ids, 112), AT(logical_ids, 120), AT(packed, 128), AT(expert_load, 136),
         AT(logits_out, 144), AT(workspace, 152), AT(workspace_size, 160), AT(stream, 168),
         AT(pool, 176), AT(gate_weight, 184), AT(gate_bias, 192), AT(bias_index, 200),
         AT(forced_mask, 208), AT(expert_map, 216), AT(dropped_weight, 224),
         AT(replica_offset, 232), AT(image_bias, 240), AT(image_range, 248));
  LAYOUT(moer_logits_args, 80, AT(struct_size, 0), AT(hidden_states, 8), AT(gate, 16),
         AT(gate_weight, 24), AT(gate_bias, 32), AT(logits_out, 40), AT(workspace, 48),
         AT(workspace_size, 56), AT(stream, 64), AT(pool, 72));
  LAYOUT(moer_plan_size_args, 72, AT(struct_size, 0), AT(num_slots, 8), AT(num_experts, 16),
         AT(block_size, 24), AT(empty_slots, 32), AT(pool, 40), AT(num_rows, 48),
         AT(workspace_size, 56), AT(workspace_alignment, 64));
  LAYOUT(moer_plan_args, 136, AT(struct_size, 0), AT(num_experts, 8), AT(block_size, 16),
         AT(empty_slots, 24), AT(ids, 32), AT(expert_map, 40), AT(counts, 48), AT(offsets, 56),
         AT(sorted_slots, 64), AT(slot_rows, 72), AT(block_experts, 80), AT(num_padded, 88),
         AT(workspace, 96), AT(workspace_size, 104), AT(stream, 112), AT(pool, 120),
         AT(num_empty_blocks, 128));
  LAYOUT(moer_permute_args, 64, AT(struct_size, 0), AT(slots_per_token, 8), AT(hidden_states, 16),
         AT(sorted_slots, 24), AT(num_padded, 32), AT(rows, 40), AT(stream, 48), AT(pool, 56));
  LAYOUT(moer_combine_args, 64, AT(struct_size, 0), AT(expert_outputs, 8), AT(weights, 16),
         AT(slot_rows, 24), AT(offsets, 32), AT(output, 40), AT(stream, 48), AT(pool, 56));
  LAYOUT(moer_backend_info, 32, AT(struct_size, 0), AT(isa, 8), AT(device_name, 16), AT(flags, 24));
  LAYOUT(moer_device_args, 64, AT(struct_size, 0), AT(device_index, 8), AT(stream, 16),
         AT(num_options, 24), AT(option_keys, 32), AT(option_values, 40), AT(flags, 48),
         AT(named_uses, 56));
  LAYOUT(moer_probe_args, 40, AT(struct_size, 0), AT(device, 8), AT(flags, 16), AT(serves, 24),
         AT(serves_settings, 32));
  LAYOUT(moer_create_args, 40, AT(struct_size, 0), AT(device, 8), AT(routing, 16), AT(uses, 24),
         AT(backend, 32));
  LAYOUT(moer_plugin, 192, AT(struct_size, 0), AT(abi_major, 8), AT(abi_minor, 12), AT(name, 16),
         AT(device, 24), AT(probe, 32), AT(create, 40), AT(destroy, 48), AT(describe, 56),
         AT(workspace, 64), AT(route, 72), AT(prepare_gate, 80), AT(refresh_gate, 88),
         AT(destroy_gate, 96), AT(allocate, 104), AT(deallocate, 112), AT(copy, 120),
         AT(synchronize, 128), AT(logits, 136), AT(plan_workspace, 144), AT(plan, 152),
         AT(permute, 160), AT(combine, 168), AT(call_workspace, 176), AT(experts, 184));
  LAYOUT(moer_stack, 64, AT(data, 0), AT(dtype, 8), AT(rank, 12), AT(shape, 16), AT(strides, 40));
  LAYOUT(moer_projection, 280, AT(struct_size, 0), AT(weight, 8), AT(scales, 72), AT(bias, 136),
         AT(multiplier, 200), AT(block, 264));
  LAYOUT(moer_experts_args, 128, AT(struct_size, 0), AT(hidden_states, 8), AT(ids, 16),
         AT(weights, 24), AT(expert_map, 32), AT(gate_proj, 40), AT(up_proj, 48), AT(down_proj, 56),
         AT(activation, 64), AT(limit, 68), AT(up_limit, 72), AT(alpha, 76),
         AT(weights_on_input, 80), AT(output, 88), AT(workspace, 96), AT(workspace_size, 104),
         AT(stream, 112), AT(pool, 120));
  LAYOUT(moer_call_workspace_args, 40, AT(struct_size, 0), AT(operation, 8), AT(call, 16),
         AT(size, 24), AT(alignment, 32));
}
// NOLINTEND(bugprone-macro-parentheses,bugprone-sizeof-expression)
