"""The operators in torch.ops.moe_router, for calls that torch traces, compiles or differentiates.

Saved graphs hold these schemas: an argument may be added at the end with a default, and no more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from moe_router import _config, _grouped_topk, _native, _open, _torch_gates, _torch_loader
from moe_router._errors import InvalidArgumentError, no_gradient
from moe_router._gate import Gate

# `settings` is a resolved config as JSON. With `keep_gate` the prepared gate is kept between calls.
_ROUTE = """route(str settings, Tensor? logits, Tensor? hidden_states, Tensor? gate_weight,
    Tensor? gate_bias, Tensor? correction_bias, Tensor? expert_scale, Tensor? forced_ids,
    Tensor? token_ids, Tensor? token_to_experts, Tensor? logical_to_physical, Tensor? replica_count,
    Tensor? num_valid_tokens, Tensor? padding_mask, bool keep_gate, str emit, bool i64_ids)
    -> Tensor[]"""
_GROUPED_TOPK = """grouped_topk(Tensor scores, int num_expert_group, int topk_group, int topk,
    bool renormalize, float routed_scaling_factor, Tensor bias, int scoring_func=0)
    -> (Tensor, Tensor)"""
_REFUSE_GRADIENT = "refuse_gradient(Tensor gradient) -> Tensor"

_library = torch.library.Library("moe_router", "DEF")


def route(
    settings: str, inputs: tuple[Any, ...], gate: Gate | None, emit: str, i64_ids: bool
) -> tuple[Any, ...]:
    """Router.route through the operator."""
    logits, hidden_states, gate_weight, gate_bias, *others, expert_load = inputs
    if gate is not None:
        if gate_weight is not None or gate_bias is not None:
            raise InvalidArgumentError("a prepared gate excludes gate_weight and gate_bias")
        if gate._settings != settings:
            raise InvalidArgumentError("the gate was prepared by another router")
        gate_weight, gate_bias = gate._weight, gate._bias
    tensors = (logits, hidden_states, gate_weight, gate_bias, *others)
    _refuse_tangents(tensors)
    # The operator changes no input, which spares the compiler its copies and suits autograd.
    if expert_load is not None:
        emit = emit + ",expert_load" if emit else "expert_load"
    outputs = torch.ops.moe_router.route.default(
        settings, *tensors, gate is not None, emit, i64_ids
    )
    if expert_load is None:
        return tuple(outputs)
    counts = outputs[-1]
    if expert_load.dtype != counts.dtype or expert_load.shape != counts.shape:
        raise InvalidArgumentError(
            f"expert_load is {expert_load.dtype} of shape {list(expert_load.shape)}, "
            f"wanted {counts.dtype} of shape {list(counts.shape)}"
        )
    expert_load.add_(counts)
    return tuple(outputs[:-1])


def grouped_topk(*arguments: Any) -> tuple[Any, ...]:
    _refuse_tangents(arguments)
    return tuple(torch.ops.moe_router.grouped_topk.default(*arguments))


def _refuse_tangents(arguments: Sequence[object]) -> None:
    """Forward-mode differentiation would otherwise take the weights as constants."""
    if forward_ad._current_level < 0:
        return
    for tensor in arguments:
        if isinstance(tensor, torch.Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise no_gradient()


def _rows(logits: torch.Tensor | None, hidden_states: torch.Tensor | None) -> torch.Tensor:
    rows = hidden_states if logits is None else logits
    if rows is None:
        raise InvalidArgumentError("a call needs logits or hidden_states")
    return rows


@functools.cache
def _router(settings: str, index: int | None) -> _native.Router:
    """Kept for good, since a captured graph may run its kernels at any time."""
    return _open.open_router(settings, _open.parse(settings), index)


def _real_route(settings: str, *arguments: Any) -> list[torch.Tensor]:
    logits, hidden_states, gate_weight, gate_bias, *others, keep_gate, emit, i64_ids = arguments
    router = _router(settings, _rows(logits, hidden_states).device.index)
    gate = None
    if keep_gate and gate_weight is not None:
        gate = _torch_gates.find(router, gate_weight, gate_bias)
        gate_weight = gate_bias = None
    inputs = (logits, hidden_states, gate_weight, gate_bias, *others, None)
    return list(router.route(inputs, gate, emit, i64_ids))


def _fake_route(settings: str, *arguments: Any) -> list[torch.Tensor]:
    logits, hidden_states, *_, emit, i64_ids = arguments
    return _fake_outputs(_open.parse(settings), _rows(logits, hidden_states), emit, i64_ids)


def _real_grouped_topk(*arguments: Any) -> tuple[torch.Tensor, ...]:
    router, inputs = _grouped_topk.plan(*arguments)
    return router._native.route(inputs, None, "", False)


def _fake_grouped_topk(
    scores: torch.Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    _bias: torch.Tensor,
    scoring_func: int = 0,
) -> tuple[torch.Tensor, ...]:
    routing = _grouped_topk.routing(
        _grouped_topk.num_experts(scores),
        topk,
        num_expert_group,
        topk_group,
        renormalize,
        routed_scaling_factor,
        scoring_func,
    )
    return tuple(_fake_outputs(_config.load(None, {"routing": routing}), scores, "", False))


def _fake_outputs(
    config: _native.Config, rows: torch.Tensor, emit: str, i64_ids: bool
) -> list[torch.Tensor]:
    return [
        rows.new_empty(
            (rows.shape[0], width) if per_token else (width,), dtype=getattr(torch, name)
        )
        for name, per_token, width in config.outputs(emit, i64_ids)
    ]


def _real_refuse_gradient(_gradient: torch.Tensor) -> torch.Tensor:
    raise no_gradient()


def _save_shapes(ctx: Any, inputs: Sequence[object], output: object) -> None:
    ctx.shapes = [
        given.shape if isinstance(given, torch.Tensor) and given.requires_grad else None
        for given in inputs
    ]


def _backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
    # The compiler traces backward even for a model that only runs forward, so the refusal is an
    # operator, which fails only when it runs.
    of_weights = gradients[0][0] if isinstance(gradients[0], list) else gradients[0]
    refusal = torch.ops.moe_router.refuse_gradient.default(of_weights)
    return tuple(None if shape is None else refusal.expand(shape) for shape in ctx.shapes)


def _define(schema: str, real: Callable[..., object], fake: Callable[..., object]) -> str:
    name = _library.define(" ".join(schema.split()), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_router::{name}", fake, lib=_library)
    return f"moe_router::{name}"


_define(_REFUSE_GRADIENT, _real_refuse_gradient, lambda gradient: gradient.new_empty(()))
for _name in (
    _define(_ROUTE, _real_route, _fake_route),
    _define(_GROUPED_TOPK, _real_grouped_topk, _fake_grouped_topk),
):
    torch.library.register_autograd(_name, _backward, setup_context=_save_shapes, lib=_library)

_torch_loader.is_compiling = torch.compiler.is_dynamo_compiling
