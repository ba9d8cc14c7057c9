"""A layer's experts by Router.experts, wherever that can serve a call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from moe_router import Projection, Router
from moe_router._projection import run_experts
from moe_router._torch import private
from moe_router.transformers._activations import activation_of
from moe_router.transformers._stock import PLAIN_CLASSES

_TYPES = (torch.bfloat16, torch.float32, torch.float16)
# For the classes that write their activation out, and have no module for it.
NO_FUNCTION = nn.Identity()


def is_inference(*tensors: Tensor | None) -> bool:
    """Whether nothing differentiates a call on these, now or by recomputing it."""
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors):
        return False
    if is_compiling():
        return True
    # It is off in the first pass of a reentrant checkpoint, which must give the bits of the second.
    is_final = private.is_forward_grad_enabled() or torch.is_inference_mode_enabled()
    return is_final and not private.is_under_torch_func() and private.dual_level() < 0


def is_readable(weight: Any) -> bool:
    """Whether Router.experts reads it in place."""
    return (
        type(weight) in PLAIN_CLASSES
        and weight.dtype in _TYPES
        and (weight.is_contiguous() or weight.mT.is_contiguous())
    )


def run_native(
    router: Router, experts: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor
) -> Tensor | None:
    """For a module that takes an experts implementation. None if the call needs another way.

    It keeps nothing between calls, so weights may be replaced, moved or offloaded at any time.
    """
    # Past nn.Module.__getattr__, which takes microseconds. A weight that LoRA or another
    # parametrization computes is not among these.
    settings = experts.__dict__
    if "is_concatenated" not in settings:  # transformers 5.5 does not say how gate and up lie
        return None
    stored, has_gate = settings[private.PARAMETERS], settings["has_gate"]
    up, down = stored.get("gate_up_proj" if has_gate else "up_proj"), stored.get("down_proj")
    up_bias = down_bias = None
    if settings["has_bias"]:
        up_bias = experts.gate_up_proj_bias if has_gate else experts.up_proj_bias
        down_bias = experts.down_proj_bias
    if settings.get("has_post_expert_norm") or not (is_readable(up) and is_readable(down)):
        return None
    if not is_inference(hidden_states, weights, up, down, up_bias, down_bias):
        return None
    activation = activation_of(experts, function_of(experts), router)
    if activation is None:
        return None
    layout: dict[str, Any] = {"transposed": 1} if settings["is_transposed"] else {}
    if has_gate:
        layout["fused"] = "concatenated" if settings["is_concatenated"] else "interleaved"
    projections = None, Projection(up, up_bias), Projection(down, down_bias)
    output: Tensor = run_experts(
        router, hidden_states, ids, weights, projections, activation, layout
    )
    return output


def function_of(experts: Any) -> Any:
    own = experts.__dict__
    return own[private.CHILDREN].get("act_fn") or own.get("act_fn", NO_FUNCTION)
