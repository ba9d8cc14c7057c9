"""The names that we use in SGLang, and all that differs between its releases."""

import dataclasses
import operator
from typing import Any

from moe_router._engines.hooking import (
    features_off,
    new_parameters,
    optional,
    require,
    unknown_flags,
)

MOE = "sglang.srt.layers.moe"
LOADING = "creating routers when the model is built"
FINISHING = "padding, placement and packed ids in our launch"

_FLAGS = (
    "top_k",
    "use_grouped_topk",
    "topk_group",
    "num_expert_group",
    "renormalize",
    "custom_routing_function",
    "routed_scaling_factor",
    "apply_routed_scaling_factor_on_output",
)
_OTHER_FLAGS = (
    "scoring_func",
    "shared_experts",
    "num_fused_shared_experts",  # before 0.5.23
    "fused_shared_experts_scaling_factor",
    "output_format",
    "runner_backend",
    "fused_gate_packed_ids",
    # The rest choose among equivalent kernels, or act after the pick.
    "torch_native",
    "routing_method_type",
    "sqrtsoftplus_log1p",
    "allow_routed_experts_capture",
    "layer_id",
)
_STEPS_AFTER_THE_PICK = (
    *("topk_ids", "topk_weights", "topk_config", "router_logits", "layer_id"),
    *("num_token_non_padded", "expert_location_dispatch_info", "padded_rows_masked"),
    *("dp_real_rows", "dp_rows_masked"),
)

topk = require(f"{MOE}.topk")
_TopKConfig = require(f"{MOE}.topk:TopKConfig", (*_FLAGS, "correction_bias"))
_fields = {field.name for field in dataclasses.fields(_TopKConfig)}
read_flags = operator.attrgetter(*_fields.intersection(_FLAGS + _OTHER_FLAGS))
NEW_FLAGS = new_parameters(_TopKConfig, (*_FLAGS, *_OTHER_FLAGS, "correction_bias"))

context = optional(LOADING, "sglang.srt.runtime_context")
TopK = optional(LOADING, f"{MOE}.topk:TopK")
FusedMoE = optional(LOADING, f"{MOE}.fused_moe_triton.layer:FusedMoE")
HashTopK = optional("hash layers", f"{MOE}.hash_topk:HashTopK")
slots_are_per_rank = optional(
    "layers with fused shared experts", f"{MOE}.utils:has_per_rank_fused_shared_slots"
)
AITER = bool(optional("looking for AITER", f"{MOE}.topk:_use_aiter"))
_handoff = optional("looking for Kimi-K3's fused front", f"{MOE}.route_quant_handoff")

capture = optional(FINISHING, f"{MOE}.topk:capture_routed_experts_if_allowed")
recorder = optional(FINISHING, f"{MOE}.topk:get_global_expert_distribution_recorder")
parallel = optional(FINISHING, f"{MOE}.topk:get_parallel")
Output = optional(FINISHING, f"{MOE}.topk:StandardTopKOutput")
PackedOutput = optional(FINISHING, f"{MOE}.topk:StandardTopKOutputPacked")
_simulations = [
    optional(FINISHING, f"{MOE}.topk:envs.SGLANG_SIMULATE_{name}_EXPERTS")
    for name in ("UNIFORM", "ROUND_ROBIN")
]
if (_after_the_pick := optional(FINISHING, f"{MOE}.topk:_post_process_topk_ids")) and (
    _new_steps := new_parameters(_after_the_pick, _STEPS_AFTER_THE_PICK)
):
    features_off[FINISHING] = f"after the pick {unknown_flags(_new_steps)}"

# 0.5.23 made the paths agree: on the scale and the shared weight without renormalizing, on
# per-rank shared slots, and on padding and placement outside CUDA and for images.
PATHS_AGREE = hasattr(topk, "fused_shared_expert_weight")
_ON_CUDA = getattr(topk, "_is_cuda", False)
_PADS_ITS_OWN_WAY = any(getattr(topk, f"_is_{name}", False) for name in ("hip", "npu", "sail"))
CAN_FINISH = FINISHING not in features_off and not _PADS_ITS_OWN_WAY and (PATHS_AGREE or _ON_CUDA)


def shared_slots(config_or_hash_layer: Any) -> int:
    name = "num_shared_topk_slots" if "shared_experts" in _fields else "num_fused_shared_experts"
    return int(getattr(config_or_hash_layer, name))


def runner_is(config: Any, name: str) -> bool:
    """Before 0.5.23 all layers have the same runner backend."""
    backend = (
        config.runner_backend if "runner_backend" in _fields else topk.get_moe_runner_backend()
    )
    return backend is not None and bool(getattr(backend, f"is_{name}")())


def kernel_routes(config: Any, *, fp4_experts: bool) -> bool:
    """Whether on CUDA the layer hands its logits to the expert kernel."""
    if config.output_format is not None:
        return config.output_format.name in ("BYPASSED", "TRITON_KERNEL")
    # Before 0.5.23 the format is chosen at each call.
    return "runner_backend" not in _fields and (
        runner_is(config, "triton_kernels")
        or runner_is(config, "flashinfer_trtllm")
        or (runner_is(config, "flashinfer_mxfp4") and not fp4_experts)
    )


def wants_packed(config: Any) -> bool:
    """Only where SGLang's own router packs: other runners unpack exactly three results."""
    if config.use_grouped_topk or config.custom_routing_function is not None:
        return False
    if getattr(config, "fused_gate_packed_ids", False) and config.scoring_func == "sqrtsoftplus":
        return runner_is(config, "flashinfer_mxfp4")
    if getattr(topk, "_SGLANG_EXPERIMENTAL_LORA_OPTI", False):
        from sglang.srt.lora.trtllm_lora_temp.environ import lora_envs

        plain = config.scoring_func == "softmax" and config.correction_bias is None
        return plain and bool(lora_envs.SGLANG_OPT_LORA_FUSED_TOPK_PACK.get())
    return False


def call_needs_own_steps() -> bool:
    """Whether SGLang has more to do after this pick than our launch can."""
    if _simulations[0].get() or _simulations[1].get():
        return True
    # From 1.0 it masks each data-parallel rank's padding, and counts the load as it places.
    return _has_dp_padding() or (
        _masks_dp_rows() and recorder().get_current_pass_count_buffer() is not None
    )


def call_masks_dp_padding_too(config: Any) -> bool:
    """Whether SGLang's router for this layer also empties the data-parallel ranks' padding."""
    if not _has_dp_padding():
        return False
    if config.use_grouped_topk:
        return config.correction_bias is not None
    fused = not config.torch_native and config.custom_routing_function is None
    return fused and config.scoring_func in ("sigmoid", "sqrtsoftplus")


def _masks_dp_rows() -> bool:
    return _ON_CUDA and hasattr(topk, "_resolve_dp_real_rows")


def _has_dp_padding() -> bool:
    return _masks_dp_rows() and topk._resolve_dp_real_rows() is not None


def uses_mega_gate(block: Any) -> bool:
    """Whether the user has asked for DeepGEMM's fused gate, and this block has a path to it."""
    asked = getattr(getattr(topk, "envs", None), "SGLANG_OPT_DEEPGEMM_MEGA_GATE", None)
    return asked is not None and bool(asked.get()) and hasattr(type(block), "mega_gate_supported")


def call_quantizes_too() -> bool:
    """Whether Kimi-K3 has asked for the kernel that routes and quantizes in one launch."""
    return getattr(getattr(_handoff, "_handoff", None), "request_x", None) is not None


def routing_inputs(layer: Any) -> tuple[Any, Any]:
    """The count of unpadded rows and the placement. Before 0.5.23 only a caller gives them."""
    return layer.routing_inputs() if hasattr(layer, "routing_inputs") else (None, None)
