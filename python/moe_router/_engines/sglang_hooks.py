"""Puts our routers into SGLang.

select_experts is handed our router as a custom routing function, so all that follows the pick
(capture, placement, padding, per-rank shared slots, the recorder) stays SGLang's own code.
The hooks bypass SGLang's HookRegistry, which only logs one that fails to apply.
"""

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_router._engines.hooking import hook, is_set, new_parameters, require
from moe_router._engines.routers import Routers
from moe_router._engines.sglang_rules import HashLayer, TopKLayer
from moe_router._router import Router

_MOE = "sglang.srt.layers.moe"
_FLAGS = (
    "top_k",
    "use_grouped_topk",
    "topk_group",
    "num_expert_group",
    "renormalize",
    "shared_experts",
    "custom_routing_function",
    "routed_scaling_factor",
    "apply_routed_scaling_factor_on_output",
    "output_format",
    "runner_backend",
    "scoring_func",
    # The rest choose among equivalent kernels, or act after the pick.
    "torch_native",
    "fused_shared_experts_scaling_factor",
    "routing_method_type",
    "sqrtsoftplus_log1p",
    "fused_gate_packed_ids",
    "allow_routed_experts_capture",
    "layer_id",
)

_TopK = require(f"{_MOE}.topk:TopK")
_TopKConfig = require(f"{_MOE}.topk:TopKConfig", (*_FLAGS, "correction_bias"))
_BYPASSED = require(f"{_MOE}.topk:TopKOutputFormat.BYPASSED")
_HashTopK = require(f"{_MOE}.hash_topk:HashTopK")
_FusedMoE = require(f"{_MOE}.fused_moe_triton.layer:FusedMoE")
_shared_slots_are_per_rank = require(f"{_MOE}.utils:has_per_rank_fused_shared_slots")
_context = require("sglang.srt.runtime_context")
_AITER = bool(require("sglang.srt.utils.aiter:use_aiter")())
_NEW_FLAGS = new_parameters(_TopKConfig, (*_FLAGS, "correction_bias"))
_read_flags = operator.attrgetter(*_FLAGS)

_routers: Routers


def install(config: dict[str, Any]) -> None:
    global _routers
    _routers = Routers(config, logging.getLogger("moe_router.sglang"))
    hook("sglang.srt.model_loader.loader:_initialize_model", _initialize_model)
    hook(
        f"{_MOE}.topk:select_experts",
        _select_experts,
        ("hidden_states", "router_logits", "topk_config", "dynamic_expert_bias"),
    )
    for method in ("_forward_torch", "_forward_xpu"):
        hook(f"{_MOE}.hash_topk:HashTopK.{method}", _hash_method, ("router_logits", "input_ids"))
    hook(
        "sglang.kernels.ops.moe.dsv4:hash_topk",
        _hash_kernel,
        ("tid2eid", "num_fused_shared_experts", "routed_scaling_factor", "scoring_func"),
    )


def _initialize_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Not in TopK's constructor: it lacks the expert count, and models change its flags afterwards.
    model = original(*args, **kwargs)
    _routers.report(type(model).__name__, _build_routers(model, _context.get_device().device))
    return model


def _build_routers(model: Any, device: str) -> Iterator[tuple[str, Router | str]]:
    for name, module in model.named_modules():
        if isinstance(module, _HashTopK):
            yield name, _routers.decide(_hash_layer(module, device))
        elif isinstance(module, _TopK):
            block = model.get_submodule(name.rpartition(".")[0])
            if (num_experts := _count_experts(module.topk_config, block)) is not None:
                yield name, _routers.decide(_topk_layer(module.topk_config, num_experts, device))


def _count_experts(config: Any, block: Any) -> int | None:
    if config.correction_bias is not None:
        return int(config.correction_bias.shape[-1])
    for experts in block.modules():
        if isinstance(experts, _FusedMoE):
            replicas = _context.get_exec().moe.ep_num_redundant_experts
            return int(experts.num_global_routed_experts - replicas)
    return None


def _topk_layer(config: Any, num_experts: int, device: str) -> TopKLayer:
    shared, backend = config.num_shared_topk_slots, config.runner_backend
    unknown = [name for name, usual in _NEW_FLAGS.items() if is_set(getattr(config, name), usual)]
    return TopKLayer(
        device=device,
        num_experts=num_experts,
        top_k=config.top_k - shared,
        shared_slots=0 if _shared_slots_are_per_rank(shared) else shared,
        scoring_func=config.scoring_func,
        renormalize=bool(config.renormalize),
        biased=config.correction_bias is not None,
        grouped=bool(config.use_grouped_topk),
        num_expert_group=config.num_expert_group,
        topk_group=config.topk_group,
        factor=config.routed_scaling_factor,
        factor_in_weights=bool(config.apply_routed_scaling_factor_on_output),
        custom_function=config.custom_routing_function is not None,
        bypassed=config.output_format == _BYPASSED,
        trtllm_routed=backend is not None and backend.is_flashinfer_trtllm_routed(),
        aiter=_AITER,
        unknown_flags=", ".join(unknown),
    )


def _select_experts(
    original: Callable[..., Any],
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    topk_config: Any,
    **options: Any,
) -> Any:
    placement = options.get("expert_location_dispatch_info")
    if options.get("dynamic_expert_bias") is not None:
        _routers.report_call_left("it has a correction bias per token")
    elif placement is not None and placement.ep_dispatch_algorithm == "fake":
        _routers.report_call_left("fake dispatch replaces the logits and the bias")
    elif torch.compiler.is_compiling():
        topk_config = _redirect(topk_config, router_logits)
    else:
        topk_config = _remembered_redirect(topk_config, router_logits)
    return original(hidden_states, router_logits, topk_config, **options)


def _remembered_redirect(config: Any, logits: torch.Tensor) -> Any:
    """Redirecting costs more than routing a token, so it is redone only when a flag changes."""
    unbiased = config.correction_bias is None
    state = id(config), _read_flags(config), unbiased, logits.shape[-1], logits.device
    remembered = getattr(config, "_moe_router", None)
    if remembered is None or remembered[0] != state:
        remembered = config._moe_router = state, _redirect(config, logits)
    return remembered[1]


def _redirect(config: Any, logits: torch.Tensor) -> Any:
    """The config under which select_experts calls our router, if we take the layer."""
    router = _routers.find(_topk_layer(config, logits.shape[-1], logits.device.type))
    if router is None:
        return config
    # Once the factor is in our weights, SGLang must see a layer that has none.
    scaled = config.apply_routed_scaling_factor_on_output
    return dataclasses.replace(
        config,
        use_grouped_topk=False,
        custom_routing_function=functools.partial(_pick, router, config),
        apply_routed_scaling_factor_on_output=False,
        routed_scaling_factor=None if scaled else config.routed_scaling_factor,
    )


def _pick(router: Router, config: Any, gating_output: torch.Tensor, **_: Any) -> Any:
    return router.route(gating_output, correction_bias=config.correction_bias)


def _hash_layer(module: Any, device: str) -> HashLayer:
    return HashLayer(
        device=device,
        num_experts=module.num_experts,
        top_k=module.tid2eid.shape[1],
        shared_slots=module.num_shared_topk_slots,
        scoring_func=module.score_func,
        factor=module.routed_scaling_factor,
    )


def _hash_method(
    original: Callable[..., Any], module: Any, router_logits: torch.Tensor, input_ids: torch.Tensor
) -> Any:
    router = _routers.find(_hash_layer(module, router_logits.device.type))
    if router is None:
        return original(module, router_logits, input_ids)
    return router.route(router_logits, token_ids=input_ids, token_to_experts=module.tid2eid)


def _hash_kernel(
    original: Callable[..., Any],
    router_logits: torch.Tensor,
    input_ids: torch.Tensor,
    tid2eid: torch.Tensor,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float = 1.0,
    scoring_func: str = "sqrtsoftplus",
) -> Any:
    layer = HashLayer(
        device=router_logits.device.type,
        num_experts=router_logits.shape[1],
        top_k=tid2eid.shape[1],
        shared_slots=num_fused_shared_experts,
        scoring_func=scoring_func,
        factor=routed_scaling_factor,
    )
    if (router := _routers.find(layer)) is not None:
        return router.route(router_logits, token_ids=input_ids, token_to_experts=tid2eid)
    return original(
        router_logits, input_ids, tid2eid, layer.shared_slots, layer.factor, layer.scoring_func
    )
