"""What runs in place of a router class's method, with its parameter names and its results."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from moe_router import Router
from moe_router.transformers._stock import is_stock

_PHI = "transformers.models.phimoe.modeling_phimoe"


class AnySite(Protocol):
    """What these functions, the review and the trial need of a Site."""

    module: Any
    kind: Kind
    router: Router
    device: torch.device
    exact_gate: object

    @property
    def original(self) -> Any: ...
    @property
    def is_replaced(self) -> bool: ...
    @property
    def is_taped(self) -> bool: ...
    def refuse_a_random_rule(self) -> None: ...
    def project(self, rows: Tensor) -> tuple[Tensor, torch.dtype]: ...
    def select(
        self, logits: Tensor, bias: Tensor | None = None, **tensors: Tensor
    ) -> tuple[Tensor, Tensor]: ...


class UnservedError(Exception):
    """Says why a call is left to the class's own code."""


def _rows(hidden_states: Tensor) -> Tensor:
    return hidden_states.flatten(0, -2)


def usual(
    site: AnySite,
    hidden_states: Tensor,
    e_score_correction_bias: Tensor | None = None,
    expert_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """At decode this code is cold and an idle reshape costs 10 µs, so it skips what it can."""
    kind = site.kind
    bias = expert_bias if e_score_correction_bias is None else e_score_correction_bias
    if kind.bias is not None:
        bias = kind.bias(site.module)
    logits, dtype = site.project(hidden_states if hidden_states.ndim == 2 else _rows(hidden_states))
    weights, ids = site.select(logits, bias)
    if kind.cast is not None:
        dtype = hidden_states.dtype if kind.cast == "as hidden" else dtype
        if dtype is not torch.float32:
            weights = weights.to(dtype=dtype)
    return logits, weights, ids


def axk2(site: AnySite, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """Its dropped groups get a key of 0, which beats a negative one, so with groups torch picks."""
    module = site.module
    if module.num_group is None:
        return usual(site, hidden_states)
    logits, _ = site.project(_rows(hidden_states))
    keys = module.apply_group_scoring(logits.detach().sigmoid() + module.e_score_correction_bias)
    return logits, *site.select(logits, forced_ids=keys.topk(module.top_k).indices)


def dbrx(site: AnySite, router_logits: Tensor) -> tuple[Tensor, ...]:
    weights, ids = site.select(router_logits)
    return weights.to(router_logits.dtype), ids


def ergo(site: AnySite, hidden_states: Tensor) -> tuple[Tensor, ...]:
    logits, weights, ids = usual(site, hidden_states)
    return logits, weights.float(), ids


def ernie(site: AnySite, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """It renormalizes by a sum that has a floor."""
    logits, weights, ids = usual(site, hidden_states)
    total = weights.sum(-1, keepdim=True).clamp(min=site.module.norm_min)
    return logits, (weights / total).to(hidden_states.dtype), ids


def gemma(site: AnySite, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """torch applies the experts' scales: the contract's `expert_scale` would hide a NaN."""
    module = site.module
    logits, _ = site.project(module.norm(hidden_states) * module.scale * module.scalar_root_size)
    weights, ids = site.select(logits)
    return logits.softmax(-1, dtype=torch.float32), weights * module.per_expert_scale[ids], ids


def hashed(site: AnySite, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, ...]:
    logits, dtype = site.project(_rows(hidden_states))
    weights, ids = site.select(
        logits, token_ids=input_ids.reshape(-1), token_to_experts=site.module.tid2eid
    )
    return logits, weights.to(dtype), ids


def inkling(site: AnySite, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """The gate's last outputs are the shared experts', whose weights its caller wants apart."""
    module, top_k = site.module, site.module.top_k
    logits, _ = site.project(_rows(hidden_states))
    weights, ids = site.select(logits, module.e_score_correction_bias)
    weights = (weights * module.global_scale.float()).to(hidden_states.dtype)
    return (
        logits[:, : -module.n_shared_experts],
        weights[:, :top_k].contiguous(),
        ids[:, :top_k].contiguous(),
        weights[:, top_k:].contiguous(),
    )


def jetmoe(site: AnySite, hidden_states: Tensor) -> tuple[Any, ...]:
    """Its caller wants the slots sorted by expert, and how many each expert has."""
    logits, weights, ids = usual(site, hidden_states)
    order = ids.flatten().argsort()
    sizes = torch.bincount(ids.flatten(), minlength=logits.shape[1]).tolist()
    return order, order // ids.shape[1], weights.flatten()[order], sizes, logits


def laguna(site: AnySite, hidden_states: Tensor) -> tuple[Tensor, ...]:
    logits, weights, ids = usual(site, hidden_states)
    cap = site.module.router_logit_softcapping
    return torch.tanh(logits / cap) * cap if cap > 0 else logits, weights, ids


def llama4(site: AnySite, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """Its caller wants a weight for every expert."""
    logits, weights, ids = usual(site, hidden_states)
    return weights.new_zeros(logits.shape).scatter(1, ids, weights), logits


def muse_spark(site: AnySite, hidden_states: Tensor) -> tuple[Tensor, ...]:
    logits = site.project(_rows(hidden_states))[0] * site.module.output_multiplier
    return logits, *site.select(logits, site.module.e_score_correction_bias)


def phi(site: AnySite, hidden_states: Tensor) -> Any:
    """In training mode its rule is random, and stays its own."""
    if not site.module.training:
        if not is_stock(sys.modules[_PHI].sparsemixer):
            raise UnservedError("something else has replaced its sparsemixer")
        return usual(site, hidden_states)
    if site.is_taped:
        site.refuse_a_random_rule()
    return site.original(hidden_states)


def zaya(
    site: AnySite, hidden_states: Tensor, router_states: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Its gate is a network whose state passes up the layers, and its last expert skips."""
    module = site.module
    states = module.down_proj(hidden_states)
    if module.use_eda and router_states is not None:
        states = states + router_states * module.router_states_scale
    logits, dtype = site.project(states)
    weights, ids = site.select(logits, module.balancing_biases)
    skips = ids == module.config.num_experts
    return logits, weights.masked_fill(skips, 0).to(dtype), ids.masked_fill(skips, 0), states


@dataclass(frozen=True)
class Gate:
    """Where a class keeps its gate's matrix, for `exact_gate`."""

    attribute: str | None = None  # of a Linear inside the router; None for the router's own weight
    has_bias: bool = False  # whether the class adds the holder's `bias`, which may be None
    dtype: torch.dtype | None = None  # in which the class multiplies, where the weights follow it

    def holder(self, router: Any) -> Any:
        return router if self.attribute is None else getattr(router, self.attribute)


@dataclass(frozen=True)
class Kind:
    project: Callable[[Any, Tensor], Tensor]
    cast: Literal["as hidden", "as logits"] | None = None  # the weights' type; None is f32
    bias: Callable[[Any], Tensor] | None = None  # None: the caller passes it, if there is one
    call: Callable[..., Any] = usual
    gate: Gate | str = Gate()  # or why `exact_gate` leaves it
    uses: tuple[str, ...] = ()  # the optional inputs that `call` passes
    routing: dict[str, Any] = field(default_factory=dict)  # where `call` does a step itself
    skips: str | None = None  # a submodule that the class calls and `call` does not
    method: str = "forward"
    # The attribute by which the enclosing block multiplies, which the router must then leave out.
    block_scale: str | None = None
    batched: bool = False  # its input is B, S, H and not T, H
