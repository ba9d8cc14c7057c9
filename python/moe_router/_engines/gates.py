"""What both engines' exact gates need: a router that computes logits alone."""

import functools
import inspect
import re
from typing import Any

import torch

from moe_router._engines.routers import Routers, Service
from moe_router._router import Router

NARROW_LOGITS = "its expert kernel routes by itself, and takes logits of the gate's own type"
_USES = ("hidden_states", "gate_logits", "gate_in_place")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST = 65536  # of a gate
_READS_WEIGHT = re.compile(
    r"self\.(gate|router|classifier)\.weight(\.to?\(|(?![.\w]))"
    r"|[\[ ]self\.gate,"  # Kimi K3 lists it among the layers whose weights it merges
)


def decide_gate(routers: Routers, device: str, gate: Any) -> Router | str:
    method = type(getattr(gate, "quant_method", None)).__name__
    weight = getattr(gate, "weight", None)
    if weight is None or weight.dtype not in _FLOATS or _quantizes(method):
        return "its weight is quantized"
    if weight.shape[1] > _WIDEST:
        return f"it is {weight.shape[1]} wide, wanted at most {_WIDEST}"
    return routers.decide(Service("exact gate", device, _USES, weight.shape[0]))


def warn_if_bypassed(routers: Routers, block: Any) -> None:
    if _reads_weight(block.__class__):
        routers.warn(
            f"cannot make every gate product of {type(block).__name__} exact: on some paths it "
            "multiplies by the gate's weight without calling the gate"
        )


def _quantizes(method: str) -> bool:
    """A method may also quantize a float weight once it is loaded."""
    return not method.startswith(("NoneType", "Unquantized", "PackWeight", "_GateLinear"))


@functools.cache
def _reads_weight(block: type) -> bool:
    try:
        return any(_READS_WEIGHT.search(inspect.getsource(each)) for each in block.__mro__[:-2])
    except (OSError, TypeError):  # a class without source
        return False
