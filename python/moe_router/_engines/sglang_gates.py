"""Puts the exact gate into SGLang's MoE blocks. Each model has a gate class of its own."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from moe_router._engines import gates, trial
from moe_router._engines.routers import Routers
from moe_router._router import Router

_ANY_GATE = re.compile(r"(\w*_)?(gate|router)(\.\w+)?")
_USUAL_GATE = re.compile(r"(gate|router)(\.\w+)?")


def take(
    routers: Routers, model: Any, block_name: str, num_experts: int, device: str, *, narrow: bool
) -> Iterator[tuple[str, Router | str]]:
    """Takes a block's gates. With `narrow`, the logits must keep the type that they have."""
    # Gemma 4's router is the block's neighbour, as are gates that route nothing.
    layer_name = block_name.rpartition(".")[0]
    for owner_name, paths in ((block_name, _ANY_GATE), (layer_name, _USUAL_GATE)):
        owner = model.get_submodule(owner_name)
        found = {
            f"{owner_name}.{path}".lstrip("."): module
            for path, module in owner.named_modules()
            if paths.fullmatch(path) and _rows(module) == num_experts
        }
        if found:
            for name, gate in found.items():
                block = model.get_submodule(name.rpartition(".")[0])
                gates.warn_if_bypassed(routers, block)
                yield name, _take(routers, gate, device, narrow)
            return
    yield f"{block_name}'s gate", "it is no linear layer with a row for each expert"


def count_rows(block: Any) -> int | None:
    """Those of the block's gate, if it has one of the usual name."""
    found = (_rows(module) for path, module in block.named_modules() if _USUAL_GATE.fullmatch(path))
    return next(filter(None, found), None)


def _rows(module: Any) -> int | None:
    weight = getattr(module, "weight", None)
    return len(weight) if isinstance(weight, torch.Tensor) and weight.dim() == 2 else None


def _take(routers: Routers, gate: Any, device: str, narrow: bool) -> Router | str:
    router = gates.decide_gate(routers, device, gate)
    if isinstance(router, str) or "forward" in vars(gate):  # two TopKs may share a gate
        return router
    # Other classes keep the correction bias under that name.
    linear = isinstance(gate, torch.nn.Linear) or hasattr(gate, "skip_bias_add")
    biased = linear and gate.bias is not None
    results = []

    def agrees() -> bool:
        # Sixteenths are exact in every type, and rows of either sign catch an activation.
        x = ((trial.uniform(4, gate.weight.shape[1]) * 32).floor() / 16 - 1).to(gate.weight.device)
        # A model converts for a linear layer, and other gates convert for themselves.
        x = x.to(gate.weight.dtype if linear else torch.get_default_dtype())
        results.append(gate(x))
        theirs = results[0][0] if isinstance(results[0], tuple) else results[0]
        results.append(theirs.dtype)
        ours = _forward(router, gate, biased, False, x)
        return bool(ours.shape == theirs.shape and (ours - theirs).norm() <= 0.01 * ours.norm())

    tensors = [gate.weight, gate.bias] if biased else [gate.weight]
    if objection := trial.run_trial(type(gate).__name__, tensors, agrees):
        return objection
    result, dtype = results
    if narrow and dtype != torch.float32:
        return gates.NARROW_LOGITS
    gate.forward = functools.partial(_forward, router, gate, biased, isinstance(result, tuple))
    if device == "cpu":
        gate.quant_method = None  # or loading would repack the weight for SGLang's AMX kernel
    return router


def _forward(
    router: Router,
    gate: Any,
    biased: bool,
    as_pair: bool,
    hidden_states: torch.Tensor,
    *_: Any,
    **__: Any,
) -> Any:
    bias = gate.bias if biased else None
    logits = router.logits(hidden_states, gate_weight=gate.weight, gate_bias=bias)
    return (logits, None) if as_pair else logits
