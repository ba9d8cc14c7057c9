"""What stands in for a router class's method, with its parameter names and its results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def _rows(hidden_states: Tensor) -> Tensor:
    return hidden_states.flatten(0, -2)


class Calls:
    """One of these methods becomes the router module's.

    At decode the experts' weights have just emptied the caches, so that each Python call costs
    about 2 µs and an idle reshape 10. `usual` therefore makes no call that it can skip.
    """

    module: Any
    kind: Kind
    tape: Any

    def project(self, rows: Tensor) -> tuple[Tensor, torch.dtype]:
        raise NotImplementedError

    def pick(self, logits: Tensor, **tensors: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def refuse_a_random_rule(self) -> None:
        raise NotImplementedError

    def usual(
        self,
        hidden_states: Tensor,
        e_score_correction_bias: Tensor | None = None,
        expert_bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        kind = self.kind
        bias = expert_bias if e_score_correction_bias is None else e_score_correction_bias
        if kind.bias is not None:
            bias = kind.bias(self.module)
        logits, dtype = self.project(
            hidden_states if hidden_states.ndim == 2 else _rows(hidden_states)
        )
        weights, ids = self.pick(logits, correction_bias=bias)
        if kind.cast is not None and not (hidden_states.dtype is dtype is weights.dtype):
            weights = kind.cast(weights, hidden_states.dtype, dtype)
        return logits, weights, ids

    def hashed(self, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, ...]:
        logits, dtype = self.project(_rows(hidden_states))
        weights, ids = self.pick(
            logits, token_ids=input_ids.reshape(-1), token_to_experts=self.module.tid2eid
        )
        return logits, weights.to(dtype), ids

    def dbrx(self, router_logits: Tensor) -> tuple[Tensor, ...]:
        weights, ids = self.pick(router_logits)
        return weights.to(router_logits.dtype), ids

    def gemma(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        module = self.module
        logits, _ = self.project(
            module.norm(hidden_states) * module.scale * module.scalar_root_size
        )
        weights, ids = self.pick(logits, expert_scale=module.per_expert_scale)
        return logits.softmax(-1, dtype=torch.float32), weights, ids

    def inkling(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """The gate's last rows are the shared experts', whose weights its caller wants apart."""
        module, top_k = self.module, self.module.top_k
        logits, _ = self.project(_rows(hidden_states))
        weights, ids = self.pick(logits, correction_bias=module.e_score_correction_bias)
        weights = (weights * module.global_scale.float()).to(hidden_states.dtype)
        return (
            logits[:, : module.num_experts],
            weights[:, :top_k].contiguous(),
            ids[:, :top_k].contiguous(),
            weights[:, top_k:].contiguous(),
        )

    def jetmoe(self, hidden_states: Tensor) -> tuple[Any, ...]:
        """Its caller wants the slots sorted by expert, and how many each expert has."""
        logits, _ = self.project(hidden_states)
        weights, ids = self.pick(logits)
        order = ids.flatten().argsort()
        sizes = torch.bincount(ids.flatten(), minlength=logits.shape[1]).tolist()
        return (
            order,
            order // ids.shape[1],
            weights.type_as(hidden_states).flatten()[order],
            sizes,
            logits,
        )

    def laguna(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        logits, weights, ids = self.usual(hidden_states)
        cap = self.module.router_logit_softcapping
        return torch.tanh(logits / cap) * cap if cap > 0 else logits, weights, ids

    def llama4(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """Its caller wants a weight for every expert."""
        logits, weights, ids = self.usual(hidden_states)
        return weights.new_zeros(logits.shape).scatter(1, ids, weights), logits

    def muse_spark(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        logits = self.project(_rows(hidden_states))[0] * self.module.output_multiplier
        return logits, *self.pick(logits, correction_bias=self.module.e_score_correction_bias)

    def phi(self, hidden_states: Tensor) -> Any:
        """In training mode its rule is random, and stays its own."""
        if not self.module.training:
            return self.usual(hidden_states)
        if self.tape is not None:
            self.refuse_a_random_rule()
        return type(self.module).forward(self.module, hidden_states)

    def zaya(
        self, hidden_states: Tensor, router_states: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Its gate is a network whose state passes up the layers, and its last expert skips."""
        module = self.module
        states = module.down_proj(hidden_states)
        if module.use_eda and router_states is not None:
            states = states + router_states * module.router_states_scale
        logits, dtype = self.project(states)
        weights, ids = self.pick(logits, correction_bias=module.balancing_biases)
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
    call: str = "usual"  # the method of Calls
    gate: Gate | str = Gate()  # or why `exact_gate` leaves it
    uses: tuple[str, ...] = ()  # the optional inputs that `call` passes
    method: str = "forward"
    # The attribute by which the enclosing block multiplies, which the router must then leave out.
    block_scale: str | None = None
    batched: bool = False  # its input is B, S, H and not T, H
