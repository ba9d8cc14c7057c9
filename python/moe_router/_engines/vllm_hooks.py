"""Puts our routers into vLLM.

A router from vLLM's factory becomes a subclass of itself with our _compute_routing. So what
follows the pick (capture, EPLB, the ids' type) and what it tells the expert kernels stay vLLM's.
"""

import inspect
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_router import _native
from moe_router._engines import VARIABLE
from moe_router._engines.hooking import hook, is_set, new_parameters, require
from moe_router._engines.routers import Routers
from moe_router._engines.vllm_rules import RouterLayer
from moe_router._router import Router

_MOE = "vllm.model_executor.layers.fused_moe"
_FACTORY = f"{_MOE}.router.router_factory:create_fused_moe_router"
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

_FusedMoERouter = require(f"{_MOE}.router.fused_moe_router:FusedMoERouter")
_MoERunner = require(f"{_MOE}.runner.moe_runner:MoERunner")
_padding_mask = require(f"{_MOE}.router.base_router:get_moe_padding_mask")
_platform = require("vllm.platforms:current_platform")
_aiter = require("vllm._aiter_ops:rocm_aiter_ops")
_NEW_FLAGS = new_parameters(require(_FACTORY), _FLAGS)

_routers: Routers


class _Taken:
    """Comes before vLLM's class in the bases of a router that we took."""

    _moe_router: Router
    _moe_layer: RouterLayer

    def _compute_routing(
        self: Any,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: torch.Tensor | None = None,
    ) -> Any:
        layer = self._moe_layer
        on_gpu = layer.masks_padding
        return self._moe_router.route(
            router_logits,
            correction_bias=self.e_score_correction_bias if layer.biased else None,
            token_ids=input_ids if layer.hashed else None,
            token_to_experts=self._hash_indices_table if layer.hashed else None,
            padding_mask=_padding_mask(router_logits.shape[0]) if on_gpu else None,
            ids_dtype=torch.int64 if on_gpu and indices_type == torch.int64 else None,
        )


def _subclass(target: str) -> tuple[type, type]:
    require(f"{target}._compute_routing", ("router_logits", "indices_type", "input_ids"))
    native = require(target)
    ours = type(native)(native.__name__, (_Taken, native), {"__module__": __name__})
    globals()[native.__name__] = ours  # vLLM pickles the classes that compiled graphs check for
    return native, ours


_OURS = dict(
    _subclass(f"{_MOE}.router.{target}")
    for target in (
        "cpu_router:CPURouter",
        "fused_topk_router:FusedTopKRouter",
        "fused_topk_bias_router:FusedTopKBiasRouter",
        "grouped_topk_router:GroupedTopKRouter",
    )
)
_NATIVE = {ours: native for native, ours in _OURS.items()}


def install(config: dict[str, Any]) -> None:
    global _routers
    # vLLM gives a handler only to loggers under its own name.
    _routers = Routers(config, logging.getLogger("vllm.moe_router"))
    hook(_FACTORY, _create_router, _FLAGS)
    hook("vllm.model_executor.model_loader.utils:process_weights_after_loading", _finish_loading)
    # vLLM's compile cache is keyed by this table. Without an entry there, a graph that was
    # compiled with another config, or without us, would be loaded as it is.
    key = json.dumps([_native.version(), config], sort_keys=True)
    require("vllm.envs:environment_variables")[VARIABLE] = lambda: key


def _create_router(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    router = original(*args, **kwargs)
    flags = inspect.signature(original).bind(*args, **kwargs).arguments
    unknown = [name for name, usual in _NEW_FLAGS.items() if is_set(flags.get(name, usual), usual)]
    if unknown:
        reason = f"it sets {', '.join(unknown)}, which this release of moe_router does not know"
        router._moe_left = reason
    elif flags.get("has_shared_expert_gate"):
        router._moe_left = "its logits hold the shared expert's gate too"
    else:
        # global_num_experts counts EPLB's replicas, which have no logits.
        _take(router, flags.get("num_logical_experts") or router.global_num_experts)
    return router


def _take(router: Any, num_experts: int) -> Router | str:
    native = _NATIVE.get(type(router), type(router))
    if native not in _OURS:
        return _leave(router, f"{native.__name__} has a rule of its own")
    layer = _layer(router, native.__name__, num_experts)
    decided = _routers.decide(layer)
    if isinstance(decided, str):
        return _leave(router, decided)
    router._moe_router, router._moe_layer = decided, layer
    router.__class__ = _OURS[native]
    return decided


def _leave(router: Any, reason: str) -> str:
    router.__class__ = _NATIVE.get(type(router), type(router))
    router._moe_left = reason
    return reason


def _layer(router: Any, kind: str, num_experts: int) -> RouterLayer:
    """A flag that a class does not keep is one that it ignores."""
    hashed = getattr(router, "_hash_indices_table", None) is not None
    return RouterLayer(
        kind=kind,
        device=_platform.device_type,
        num_experts=num_experts,
        top_k=router.top_k,
        scoring_func=router.scoring_func,
        renormalize=bool(router.renormalize),
        factor=getattr(router, "routed_scaling_factor", 1.0),
        biased=getattr(router, "e_score_correction_bias", None) is not None and not hashed,
        grouped=bool(getattr(router, "use_grouped_topk", kind == "GroupedTopKRouter")),
        num_expert_group=getattr(router, "num_expert_group", None),
        topk_group=getattr(router, "topk_group", None),
        hashed=hashed,
        shared_slots=getattr(router, "num_fused_shared_experts", 0),
        shared_weight=getattr(router, "shared_expert_weight", 1.0),
        first_shared_id=router.global_num_experts,
        masks_padding=router.masks_padding,
        custom_function=getattr(router, "custom_routing_function", None) is not None,
        image_bias=router.bias_vl is not None,
        aiter=bool(_aiter.is_fused_moe_enabled()),
    )


def _finish_loading(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    _routers.report(type(model).__name__, _review(model))
    return result


def _review(model: Any) -> Iterator[tuple[str, Router | str]]:
    """Only now are the expert kernels chosen, and models have finished changing their routers."""
    for name, module in model.named_modules():
        if isinstance(module, _MoERunner) and module.is_monolithic:
            _leave(module.router, "its expert kernel routes by itself")
        elif isinstance(module, _Taken):
            yield name, _take(module, module._moe_layer.num_experts)
        elif isinstance(module, _FusedMoERouter):
            yield name, getattr(module, "_moe_left", "the model builds its own router")
