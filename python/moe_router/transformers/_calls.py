"""What stands in for a router class's method, with its parameter names and its results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


class StandIn(Protocol):
    """What a call is given in the place of the router's `self`."""

    module: Any
    kind: Kind

    def project(self, rows: Tensor) -> tuple[Tensor, torch.dtype]: ...

    def pick(self, logits: Tensor, **tensors: Any) -> tuple[Tensor, Tensor]: ...


def _rows(hidden_states: Tensor) -> Tensor:
    # At decode the experts' weights have emptied the caches, and an idle reshape takes 10 µs.
    return hidden_states if hidden_states.ndim == 2 else hidden_states.flatten(0, -2)


def usual(
    site: StandIn,
    hidden_states: Tensor,
    e_score_correction_bias: Tensor | None = None,
    expert_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    kind = site.kind
    bias = expert_bias if e_score_correction_bias is None else e_score_correction_bias
    if kind.bias is not None:
        bias = kind.bias(site.module)
    logits, dtype = site.project(_rows(hidden_states))
    weights, ids = site.pick(logits, correction_bias=bias)
    if kind.cast is not None:
        weights = kind.cast(weights, hidden_states.dtype, dtype)
    return logits, weights, ids


def hashed(site: StandIn, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, ...]:
    logits, dtype = site.project(_rows(hidden_states))
    weights, ids = site.pick(
        logits, token_ids=input_ids.reshape(-1), token_to_experts=site.module.tid2eid
    )
    return logits, weights.to(dtype), ids


def dbrx(site: StandIn, router_logits: Tensor) -> tuple[Tensor, ...]:
    weights, ids = site.pick(router_logits)
    return weights.to(router_logits.dtype), ids


def gemma(site: StandIn, hidden_states: Tensor) -> tuple[Tensor, ...]:
    module = site.module
    logits, _ = site.project(module.norm(hidden_states) * module.scale * module.scalar_root_size)
    weights, ids = site.pick(logits, expert_scale=module.per_expert_scale)
    return logits.softmax(-1, dtype=torch.float32), weights, ids


def inkling(site: StandIn, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """The gate's last rows are the shared experts', whose weights its caller wants apart."""
    module, top_k = site.module, site.module.top_k
    logits, _ = site.project(_rows(hidden_states))
    weights, ids = site.pick(logits, correction_bias=module.e_score_correction_bias)
    weights = (weights * module.global_scale.float()).to(hidden_states.dtype)
    return (
        logits[:, : module.num_experts],
        weights[:, :top_k].contiguous(),
        ids[:, :top_k].contiguous(),
        weights[:, top_k:].contiguous(),
    )


def jetmoe(site: StandIn, hidden_states: Tensor) -> tuple[Any, ...]:
    """Its caller wants the slots sorted by expert, and how many each expert has."""
    logits, _ = site.project(hidden_states)
    weights, ids = site.pick(logits)
    order = ids.flatten().argsort()
    sizes = torch.bincount(ids.flatten(), minlength=logits.shape[1]).tolist()
    return (
        order,
        order // ids.shape[1],
        weights.type_as(hidden_states).flatten()[order],
        sizes,
        logits,
    )


def laguna(site: StandIn, hidden_states: Tensor) -> tuple[Tensor, ...]:
    logits, weights, ids = usual(site, hidden_states)
    cap = site.module.router_logit_softcapping
    return torch.tanh(logits / cap) * cap if cap > 0 else logits, weights, ids


def llama4(site: StandIn, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """Its caller wants a weight for every expert."""
    logits, weights, ids = usual(site, hidden_states)
    return weights.new_zeros(logits.shape).scatter(1, ids, weights), logits


def muse_spark(site: StandIn, hidden_states: Tensor) -> tuple[Tensor, ...]:
    logits = site.project(_rows(hidden_states))[0] * site.module.output_multiplier
    return logits, *site.pick(logits, correction_bias=site.module.e_score_correction_bias)


def zaya(
    site: StandIn, hidden_states: Tensor, router_states: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Its gate is a network with a state that passes up the layers, and its last expert skips."""
    module = site.module
    states = module.down_proj(hidden_states)
    if module.use_eda and router_states is not None:
        states = states + router_states * module.router_states_scale
    logits, dtype = site.project(states)
    weights, ids = site.pick(logits, correction_bias=module.balancing_biases)
    computes = ids != module.num_experts
    return logits, (weights * computes).to(dtype), ids * computes, states


@dataclass(frozen=True)
class Gate:
    """Where a class keeps its gate's matrix, for `exact_gate`."""

    attribute: str | None = None  # of a Linear inside the router; None for the router's own weight
    has_bias: bool = False
    dtype: torch.dtype | None = None  # in which the class multiplies, where the weights follow it

    def holder(self, router: Any) -> Any:
        return router if self.attribute is None else getattr(router, self.attribute)


@dataclass(frozen=True)
class Kind:
    project: Callable[[Any, Tensor], Tensor]
    cast: Callable[[Tensor, torch.dtype, torch.dtype], Tensor] | None = None  # None: f32
    bias: Callable[[Any], Tensor] | None = None  # None: the caller passes it, if there is one
    call: Callable[..., tuple[Any, ...]] = usual
    gate: Gate | str = Gate()  # or why `exact_gate` leaves it
    method: str = "forward"
    # The attribute by which the enclosing block multiplies, which the router must then leave out.
    block_scale: str | None = None
    batched: bool = False  # its input is B, S, H and not T, H
    random_in_training: bool = False
