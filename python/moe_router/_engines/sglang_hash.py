"""Takes DeepSeek-V4's hash layers in SGLang."""

from collections.abc import Callable
from typing import Any

import torch

from moe_router._engines import sglang_release as release
from moe_router._engines.routers import Routers
from moe_router._engines.sglang_rules import HashLayer


def read_layer(module: Any, device: str) -> HashLayer:
    return HashLayer(
        device=device,
        num_experts=module.num_experts,
        top_k=module.tid2eid.shape[1],
        shared_slots=release.shared_slots(module),
        scoring_func=module.score_func,
        factor=module.routed_scaling_factor,
    )


def method(
    routers: Routers,
    original: Callable[..., Any],
    module: Any,
    router_logits: torch.Tensor,
    input_ids: torch.Tensor,
) -> Any:
    router = routers.find(read_layer(module, router_logits.device.type))
    if router is None:
        return original(module, router_logits, input_ids)
    return router.route(router_logits, token_ids=input_ids, token_to_experts=module.tid2eid)


def kernel(
    routers: Routers,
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
    if (router := routers.find(layer)) is not None:
        return router.route(router_logits, token_ids=input_ids, token_to_experts=tid2eid)
    return original(
        router_logits, input_ids, tid2eid, layer.shared_slots, layer.factor, layer.scoring_func
    )
