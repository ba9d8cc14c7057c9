"""Which of the contract's activations a module computes, found by trying each beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from moe_router import Projection, Router
from moe_router._projection import Activation, run_experts
from moe_router._torch import private
from moe_router.transformers._stock import is_intercepted, is_stock

# By the code and the settings, which modules share.
_found: dict[tuple[Any, ...], Activation | None] = {}


def activation_of(experts: Any, function: Any, router: Router) -> Activation | None:
    """`function` is the module or function that `experts` calls. None if the contract lacks it."""
    is_module = isinstance(function, nn.Module)
    if is_module and is_intercepted(function):
        return None
    settings = experts.__dict__
    if "_apply_gate" in settings:
        return None
    limit = settings.get("swiglu_limit", settings.get("limit"))
    alpha, up_limit = settings.get("alpha", settings.get("swiglu_alpha")), None
    approximate = function.__dict__.get("approximate") if is_module else None
    inner = code = type(function).forward if is_module else function
    if is_module and (caps := function.__dict__[private.CHILDREN]):
        if list(caps) != ["gate_softcap", "up_softcap"] or any(map(is_intercepted, caps.values())):
            return None
        limit, up_limit = function.gate_softcap.softcap, function.up_softcap.softcap
        inner = type(function.gate_softcap).forward
    apply_gate = getattr(type(experts), "_apply_gate", code)
    key = code, inner, apply_gate, type(experts), approximate, limit, up_limit, alpha
    if is_compiling():
        # Giving the compiler the module would tie the graph to this layer.
        known: tuple[Activation | None, ...] = _look_up_while_compiling(*key)
        return (known or _search_while_compiling(experts, function, router, *key))[0]
    try:
        return _found[key]
    except KeyError:
        return _found.setdefault(key, _search(experts, function, router, *key))


def activate(experts: Any, function: Any, gate: Tensor | None, up: Tensor) -> Any:
    """By the module's own code."""
    if gate is None:
        return function(up)
    if not hasattr(experts, "_apply_gate"):
        return function(gate) * up
    pairs = torch.stack([gate, up], -2 if experts.is_concatenated else -1)
    return experts._apply_gate(pairs.flatten(-2))


def _search(experts: Any, function: Any, router: Router, *key: Any) -> Activation | None:
    code, parameters = key[:3], key[-3:]
    if not all(map(is_stock, code)):
        return None
    with private.without_dispatch_modes(), private.without_autocast(), torch.no_grad():
        compute, wanted = _probe(experts, function, router)
        for candidate in _candidates(getattr(experts, "has_gate", True), *parameters):
            # GELU's two forms are up to 5e-4 apart.
            if torch.allclose(compute(candidate), wanted, rtol=2e-5, atol=2e-5):
                return candidate
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _look_up_while_compiling(*key: Any) -> tuple[Activation | None, ...]:
    return (_found[key],) if key in _found else ()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _search_while_compiling(
    experts: Any, function: Any, router: Router, *key: Any
) -> tuple[Activation | None, ...]:
    return (_found.setdefault(key, _search(experts, function, router, *key)),)


def _candidates(has_gate: bool, *parameters: Any) -> Iterator[Activation]:
    limit, up_limit, alpha = parameters
    if has_gate and isinstance(limit, int | float) and 0 < limit < torch.inf:
        if up_limit is not None:
            yield "situ", limit, up_limit, None
        if alpha is not None:
            yield "swiglu_oai", limit, None, alpha
        yield "clamp_silu", limit, None, None
        yield "silu_clamp", limit, None, None
    for name in ("silu", "gelu", "gelu_tanh", "relu2"):
        yield name, None, None, None


def _probe(
    experts: Any, function: Any, router: Router
) -> tuple[Callable[[Activation], Tensor], Tensor]:
    """One expert whose matrices pass g and u through, on values from 0.01 to 10,000."""
    on_cpu: Any = {"dtype": torch.float32, "device": "cpu"}
    sizes = torch.logspace(-2, 4, 37, **on_cpu)
    values = torch.cat([-sizes, sizes])
    pairs, identity = torch.cartesian_prod(values, values), torch.eye(2, **on_cpu)[None]
    has_gate, weights = getattr(experts, "has_gate", True), torch.ones(len(pairs), 1, **on_cpu)
    # So that the tolerance does not meet a large u times an activation's rounded tail.
    size = pairs[:, 1:].abs().clamp(min=1) if has_gate else 1

    ids = torch.zeros_like(weights, dtype=torch.int32)
    gate_proj = Projection(identity[:, :1]) if has_gate else None
    projections = gate_proj, Projection(identity[:, 1:]), Projection(identity[:, :, :1])

    def compute(activation: Activation) -> Any:
        return run_experts(router, pairs, ids, weights, projections, activation, {})[:, :1] / size

    gate, up = pairs[:, :1].repeat(1, 2), pairs[:, 1:].repeat(1, 2)
    return compute, activate(experts, function, gate if has_gate else None, up)[:, :1] / size
