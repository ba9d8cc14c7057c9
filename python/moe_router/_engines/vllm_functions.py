"""Takes the top-k functions that vLLM's models call where they build no router."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from moe_router._engines import vllm_release as release
from moe_router._engines.hooking import features_off, hook, unknown_flags
from moe_router._engines.routers import Routers
from moe_router._engines.vllm_routers import output_form, token_inputs
from moe_router._engines.vllm_rules import RouterLayer
from moe_router._router import Router

# The blocks that call fused_topk, with their expert count and whether they renormalize.
PLAIN_BLOCKS: dict[str, Callable[[Any], tuple[int, bool]]] = {
    "MiniCPMMoE": lambda block: (block.num_total_experts, True),
    "NomicMoE": lambda block: (block.num_total_experts, False),
    "Qwen4ExpMegaMoeBlock": lambda block: (block.n_routed_experts, block.renormalize),
}

# Those that call fused_grouped_topk with MegaMoE, with its arguments that _grouped_layer takes.
GROUPED_BLOCKS: dict[str, Callable[[Any], tuple[bool, int, int, str]]] = {
    "Glm5NextMoE": lambda block: (block.mega_renormalize, 1, 1, "sigmoid"),
    "KimiMoE": lambda block: (
        block.moe_renormalize,
        block.num_expert_group,
        block.topk_group,
        block.moe_router_activation_func,
    ),
}
_GROUPED = "the layers of Kimi K3 and GLM-5 with MegaMoE"

_plain_routers: dict[tuple[int, int, bool], Router] = {}
_grouped_routers: dict[RouterLayer, Router] = {}


def take_plain_block(routers: Routers, block: Any) -> Router | str:
    """Creates the router now, since vLLM compiles these models before their first call."""
    source = sys.modules[type(block).__module__]
    if not release.HAS_PADDING_MASK:
        return release.HIDDEN_MASK
    if release.fused_topk is None or not hasattr(source, "fused_topk"):
        return "it does not call fused_topk as we know it"
    try:
        experts, renormalize = PLAIN_BLOCKS[type(block).__name__](block)
        key = experts, block.top_k, bool(renormalize)
    except AttributeError as error:
        return f"it keeps its settings where we don't look ({error})"
    layer = RouterLayer(
        kind="fused_topk",
        device=release.platform.device_type,
        num_experts=experts,
        top_k=block.top_k,
        renormalize=bool(renormalize),
        masks_padding=True,
        aiter=release.uses_aiter(),
    )
    decided = routers.decide(layer)
    if not isinstance(decided, str):
        _plain_routers[key] = decided
        # Only in this module, which discards the third result.
        vars(source)["fused_topk"] = _fused_topk
    return decided


def _fused_topk(
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    topk: int,
    renormalize: bool,
    *more: Any,
    **named: Any,
) -> Any:
    router = _plain_routers.get((gating_output.shape[-1], topk, bool(renormalize)))
    if router is None or more or named:
        return release.fused_topk(hidden_states, gating_output, topk, renormalize, *more, **named)
    inputs = output_form(release.padding_mask, gating_output, None)
    return *router.route(gating_output, **inputs), None


def take_grouped_block(routers: Routers, block: Any) -> Router | str:
    try:
        flags = GROUPED_BLOCKS[type(block).__name__](block)
        experts, top_k = len(block.gate.e_score_correction_bias), int(block.experts.top_k)
        layer = _grouped_layer(experts, top_k, *flags, block.routed_scaling_factor)
    except AttributeError as error:
        return f"it keeps its settings where we don't look ({error})"
    decided = routers.decide(layer)
    if isinstance(decided, str):
        return decided
    # Hooked only for these models, since vLLM's compiled grouped_topk calls the function too.
    target = f"{release.MOE}.router.grouped_topk_router:fused_grouped_topk"
    if not (_grouped_routers or hook(target, _fused_grouped_topk, feature=_GROUPED)):
        return features_off[_GROUPED]
    _grouped_routers[layer] = decided
    return decided


def _grouped_layer(
    experts: int, top_k: int, renormalize: bool, groups: int, kept: int, scoring: str, factor: float
) -> RouterLayer:
    return RouterLayer(
        kind="fused_grouped_topk",
        device=release.platform.device_type,
        num_experts=experts,
        top_k=top_k,
        scoring_func=scoring,
        renormalize=bool(renormalize),
        factor=factor,
        biased=True,
        grouped=True,
        num_expert_group=groups,
        topk_group=kept,
    )


def _fused_grouped_topk(
    original: Callable[..., Any],
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    topk: int,
    renormalize: bool,
    e_score_correction_bias: torch.Tensor,
    num_expert_group: int = 0,
    topk_group: int = 0,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    *more: Any,
    **named: Any,
) -> Any:
    bias = e_score_correction_bias
    flags = num_expert_group, topk_group, scoring_func, routed_scaling_factor
    if not (more or named):
        layer = _grouped_layer(gating_output.shape[-1], topk, renormalize, *flags)
        if layer in _grouped_routers:
            return _grouped_routers[layer].route(gating_output, correction_bias=bias)
    return original(hidden_states, gating_output, topk, renormalize, bias, *flags, *more, **named)


def fused_topk_bias(
    routers: Routers,
    original: Callable[..., Any],
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    scoring_func: str,
    e_score_correction_bias: torch.Tensor | None,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    input_tokens: torch.Tensor | None = None,
    hash_indices_table: torch.Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    bias_vl: torch.Tensor | None = None,
    image_sentinel_lo: int = 0,
    **unknown: Any,
) -> Any:
    """With MegaMoE, DeepSeek-V4, MiniMax-M3 and Ergo have no router, and call this function."""
    bias, table = e_score_correction_bias, hash_indices_table
    layer = RouterLayer(
        kind="fused_topk_bias",
        device=gating_output.device.type,
        num_experts=gating_output.shape[-1],
        top_k=topk,
        scoring_func=scoring_func,
        renormalize=bool(renormalize),
        factor=routed_scaling_factor,
        biased=bias is not None and table is None,
        hashed=table is not None,
        masks_padding=True,
        image_bias=bias_vl is not None and image_sentinel_lo > 0,
        aiter=release.uses_aiter(),
    )
    if unknown:
        routers.report_call_left(unknown_flags(unknown))
    elif (router := routers.find(layer, layer.kind)) is not None:
        inputs = output_form(release.padding_mask, gating_output, indices_type)
        if layer.hashed or layer.image_bias:
            inputs |= token_inputs(
                layer, gating_output, input_tokens, bias, table, bias_vl, image_sentinel_lo
            )
        else:
            inputs["correction_bias"] = bias
        weights, ids = router.route(gating_output, **inputs)
        return weights, ids.to(indices_type or torch.int32)
    return original(
        *(hidden_states, gating_output, scoring_func, bias, topk, renormalize, indices_type),
        *(input_tokens, table, routed_scaling_factor, bias_vl, image_sentinel_lo),
        **unknown,
    )
