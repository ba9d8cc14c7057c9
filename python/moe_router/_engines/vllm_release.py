"""The names that we use in vLLM, and all that differs between its releases."""

from collections.abc import Callable
from typing import Any

import torch

from moe_router._engines.formulas import name_of
from moe_router._engines.hooking import optional, require

MOE = "vllm.model_executor.layers.fused_moe"
FACTORY = f"{MOE}.router.router_factory:create_fused_moe_router"
HIDDEN_MASK = "it masks padded rows, and this release hides the mask from us"

# Gives the padded rows of a batch of so many tokens.
Padding = Callable[[int], torch.Tensor | None]

platform = require("vllm.platforms:current_platform")
compile_cache_key = optional(
    "an entry in the compile cache's key", "vllm.envs:environment_variables"
)
_Runner = optional("looking at the expert kernels", f"{MOE}.runner.moe_runner:MoERunner")
_aiter = optional("looking for AITER", "vllm._aiter_ops:rocm_aiter_ops")
_padding_mask = optional(
    "the layers that mask padded rows",
    f"{MOE}.router.base_router:get_moe_padding_mask",
    f"{MOE}.router.fused_topk_router:_get_padding_mask",  # before 0.34
)
HAS_PADDING_MASK = _padding_mask is not None
fused_topk = optional(
    "the layers of MiniCPM, Nomic and Qwen4's MegaMoE",
    f"{MOE}.router.fused_topk_router:fused_topk",
    parameters=("hidden_states", "gating_output", "topk", "renormalize"),
)
ROUTER_CLASSES = [
    found
    for target in (
        "aiter_shared_routed_fused_moe_router:AiterSharedRoutedFusedMoERouter",
        "cpu_router:CPURouter",
        "custom_routing_router:CustomRoutingRouter",
        "fused_topk_bias_router:FusedTopKBiasRouter",
        "fused_topk_router:FusedTopKRouter",
        "grouped_topk_router:GroupedTopKRouter",
        "zero_expert_router:ZeroExpertRouter",
    )
    if optional(
        feature := f"the layers of {target.partition(':')[2]}",
        f"{MOE}.router.{target}._compute_routing",
        parameters=("hidden_states", "router_logits", "indices_type", "input_ids"),
    )
    and (found := optional(feature, f"{MOE}.router.{target}"))
]


def is_runner(module: Any) -> bool:
    return _Runner is not None and isinstance(module, _Runner)


def has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_tile"))


def uses_aiter() -> bool:
    return _aiter is not None and bool(_aiter.is_fused_moe_enabled())


def padding_mask(tokens: int) -> torch.Tensor | None:
    mask: torch.Tensor | None = _padding_mask(tokens)
    # Before 0.34 it is too short once the data-parallel ranks' rows are gathered.
    return mask if mask is not None and mask.shape[0] == tokens else None


def padding_of(router: Any, kind: str) -> Padding | None:
    """How the router finds the padded rows, if it empties them."""
    function: Any = getattr(router, "custom_routing_function", None)
    if name_of(function) == "NemotronShortcutMoE.route_logit_space":  # from 0.36
        own: Padding | None = function.__globals__.get("dp_padding_rows")
        return own
    return padding_mask if _masks_padding(router, kind, name_of(function)) else None


def _masks_padding(router: Any, kind: str, function: str) -> bool:
    if function == "Gemma4Router.routing_function":  # on a GPU, from 0.34
        shared_mask = getattr(_padding_mask, "__name__", "") == "get_moe_padding_mask"
        return shared_mask and bool(platform.is_cuda_alike())
    if kind in ("FusedTopKRouter", "FusedTopKBiasRouter", "ZeroExpertRouter"):
        return True
    # Before 0.35 no router says, and the grouped one masks only on request.
    return bool(getattr(router, "masks_padding", getattr(router, "skip_padding", False)))


def has_shared_gate(router: Any, kind: str) -> bool:
    """Before 0.35, AITER's router took the shared experts' gate for granted."""
    return bool(getattr(router, "has_shared_expert_gate", kind.startswith("AiterShared")))


def routers_in(module: torch.nn.Module) -> dict[str, Any]:
    """By attribute. Before 0.35 a router is no torch module."""
    attributes = vars(module) | dict(module.named_children())
    return {name: each for name, each in attributes.items() if hasattr(each, "_compute_routing")}
