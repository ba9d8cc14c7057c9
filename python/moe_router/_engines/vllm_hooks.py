"""Puts our routers, our plan and our gate into vLLM."""

import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_router import Plan, _native
from moe_router._engines import (
    VARIABLE,
    align,
    frames,
    vllm_experts,
    vllm_functions,
    vllm_gates,
    vllm_routers,
)
from moe_router._engines import vllm_release as release
from moe_router._engines.experts import review
from moe_router._engines.hooking import (
    features_off,
    hook,
    is_set,
    new_parameters,
    require,
    unknown_flags,
)
from moe_router._engines.routers import AITER, BYPASSED, INLINE_TOP_K, Routers, Service
from moe_router._router import Router

_FLAGS = (
    "top_k",
    "global_num_experts",
    "renormalize",
    "use_grouped_topk",
    "num_expert_group",
    "topk_group",
    "scoring_func",
    "num_fused_shared_experts",
    "shared_expert_weight",
    "has_shared_expert_gate",
    "routed_scaling_factor",
    "e_score_correction_bias",
    "custom_routing_function",
    "eplb_state",
    "zero_expert_type",
    "num_logical_experts",
    "hash_indices_table",
    "bias_vl",
    "image_sentinel_lo",
    "skip_padding",
)
_NEW_FLAGS = new_parameters(require(release.FACTORY), _FLAGS)

# Modules that route with neither a router nor one of vLLM's top-k functions.
OWN_ROUTING = {
    "K2HorizonMoVAAttention": "it calls torch.topk for its value experts",
    "MoESwiGLUFFN": INLINE_TOP_K,
    "MoESwiGLUFFNFP8": INLINE_TOP_K,
    "Moondream3TextMoE": INLINE_TOP_K,
}
_REMEDY = "Name a kernel that calls the router, such as `--moe-backend triton`. "

_routers: Routers


def install(config: dict[str, Any]) -> None:
    global _routers
    # vLLM gives a handler only to loggers under its own name.
    _routers = Routers(config, logging.getLogger("vllm.moe_router"))
    hook(release.FACTORY, _create_router)
    hook(
        "vllm.model_executor.model_loader.utils:process_weights_after_loading",
        _finish_loading,
        feature="the list of each model's layers",
    )
    hook(
        f"vllm._custom_ops:{align.NAME}",
        _align,
        ("topk_ids", "sorted_token_ids", "experts_ids", "num_tokens_post_pad", "expert_map"),
        feature=align.NAME,
    )
    if release.HAS_PADDING_MASK:
        hook(
            f"{release.MOE}.router.fused_topk_bias_router:fused_topk_bias",
            functools.partial(vllm_functions.fused_topk_bias, _routers),
            ("gating_output", "hash_indices_table", "bias_vl", "image_sentinel_lo"),
            feature="the layers that route for MegaMoE",
        )
    vllm_experts.install(_routers)
    if _routers.exact_gate:
        vllm_gates.install(_routers)
    if release.compile_cache_key is not None:
        # Or a graph that was compiled with another config, or without us, would be loaded as it is.
        key = json.dumps([_native.version(), config], sort_keys=True)
        release.compile_cache_key[VARIABLE] = lambda: key
    _routers.report_features_off(features_off)


def _create_router(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    router = original(*args, **kwargs)
    flags = inspect.signature(original).bind(*args, **kwargs).arguments
    unknown = [name for name, usual in _NEW_FLAGS.items() if is_set(flags.get(name, usual), usual)]
    gated = flags.get("has_shared_expert_gate")
    shared = flags.get("num_fused_shared_experts", 0)
    if unknown:
        router._moe_left = unknown_flags(unknown)
    elif gated and not shared:
        router._moe_left = "its logits hold the shared expert's gate, but it has no slot for it"
    else:
        experts = flags.get("num_logical_experts") or router.global_num_experts
        vllm_routers.take(_routers, router, vllm_routers.Built(experts, shared if gated else 0))
    return router


def _finish_loading(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    if (device := release.platform.device_type) == "cpu":
        frames.install("vllm.v1.worker.cpu_worker:CPUWorker.execute_model")
    parts = dict(_review(model))
    _routers.check_all_routed(parts, _REMEDY)
    if parts:
        _routers.decide(Service("plan", device, ("plan",), aiter=release.uses_aiter()))
    if _routers.exact_gate:
        parts |= vllm_gates.review(_routers, model)
    parts |= review(_routers, vllm_experts.layers_of(model), device)
    _routers.report(type(model).__name__, parts.items())
    return result


def _review(model: Any) -> Iterator[tuple[str, Router | str]]:
    """Only now are the expert kernels chosen, and models have finished changing their routers."""
    owners = {}
    for name, module in model.named_modules():
        kind = type(module).__name__
        if kind in vllm_functions.PLAIN_BLOCKS:
            yield name, vllm_functions.take_plain_block(_routers, module)
        elif kind in vllm_functions.GROUPED_BLOCKS and getattr(module, "use_mega_moe", False):
            yield name, vllm_functions.take_grouped_block(_routers, module)
        elif kind in OWN_ROUTING:
            yield name, OWN_ROUTING[kind]
        for attribute, router in release.routers_in(module).items():
            # A model may hold its router too. The runner comes later, and knows the kernel.
            owners[router] = f"{name}.{attribute}".lstrip("."), module
    for router, (name, owner) in owners.items():
        runs = release.is_runner(owner)
        if runs and release.uses_aiter() and owner.moe_config.use_ep:
            yield name, vllm_routers.leave(router, AITER)
        elif hasattr(router, "_moe_built"):
            decided = vllm_routers.take(_routers, router, router._moe_built)
            # The router stays ours: with data parallelism, padded batches do call it.
            bypassed = runs and owner.is_monolithic and not isinstance(decided, str)
            yield name, BYPASSED if bypassed else decided
        else:
            yield name, getattr(router, "_moe_left", "the model builds its own router")


def _align(
    original: Callable[..., Any],
    topk_ids: torch.Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: torch.Tensor,
    experts_ids: torch.Tensor,
    num_tokens_post_pad: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    scatter_idx: torch.Tensor | None = None,
    **unknown: Any,
) -> None:
    """Fills vLLM's buffers. It drops empty slots, and passes a map only to drop other ranks'."""
    layer = Service("plan", topk_ids.device.type, ("plan",), aiter=release.uses_aiter())
    if unknown:
        _routers.report_call_left(unknown_flags(unknown))
    elif planner := align.find_planner(_routers, layer, block_size, num_experts):
        ids = align.as_slots(topk_ids)
        out = Plan(
            sorted_slots=sorted_token_ids,
            block_experts=experts_ids,
            num_padded=num_tokens_post_pad,
            slot_rows=None if scatter_idx is None else scatter_idx.view(ids.shape),
        )
        planner.plan(ids, block_size, num_experts, expert_map, out=out)
        if scatter_idx is not None:  # a kept slot's own index, where we wrote its row
            slots = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
            torch.where(scatter_idx < 0, scatter_idx, slots.view_as(scatter_idx), out=scatter_idx)
        return
    buffers = sorted_token_ids, experts_ids, num_tokens_post_pad, expert_map, scatter_idx
    original(topk_ids, num_experts, block_size, *buffers, **unknown)
