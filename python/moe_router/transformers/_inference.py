"""A layer's experts by Router.experts, wherever that can serve a call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from moe_router import Projection, Router, _projection
from moe_router._torch import private
from moe_router.transformers._activations import activation_of

_OUTPUT = {"output": None}
_TYPES = (torch.bfloat16, torch.float32, torch.float16)
_CLASSES = (nn.Parameter, Tensor, private.FakeTensor)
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
    return is_final and not private.is_under_torch_func() and not private.is_in_dual_level()


def is_readable(weight: Any) -> bool:
    """Whether Router.experts reads it in place."""
    return (
        type(weight) in _CLASSES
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
    settings, stored = experts.__dict__, experts._parameters
    has_gate = settings["has_gate"]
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
    return call(router, hidden_states, ids, weights, projections, activation, layout)


def function_of(experts: Any) -> Any:
    return experts._modules.get("act_fn") or experts.__dict__.get("act_fn", NO_FUNCTION)


def call(
    router: Router,
    hidden_states: Tensor,
    ids: Tensor,
    weights: Tensor,
    projections: _projection.Projections,
    activation: _projection.Activation,
    layout: dict[str, Any],
) -> Tensor:
    """Router.experts, with options by which the binding makes the views of a fused weight."""
    inputs, options = _projection.arguments(hidden_states, weights, ids, projections, activation)
    output: Tensor = router._call("experts", inputs, options | layout, _OUTPUT)[0]
    return output
