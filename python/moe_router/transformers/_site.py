"""One router module of a model, while moe-router stands in for its method."""

from __future__ import annotations

import warnings
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from moe_router import Router, UnsupportedError
from moe_router.transformers._calls import Calls, Gate, Kind
from moe_router.transformers._kinds import KINDS
from moe_router.transformers._picker import Picker


class Site(Picker, Calls):
    """Shadows the method in the module's own __dict__.

    The module keeps its class, parameters, buffers and hooks, and a copy of it gets a copy of this.
    """

    # Defaults, which a model pickled by 0.1.0 also gets.
    exact_gate: tuple[Gate, Any] | None = None
    """With the module that holds its weight, if we compute the logits too."""

    def __init__(self, name: str, module: nn.Module, kind_name: str, router: Router) -> None:
        self.name = name
        self.module: Any = module
        self.kind_name = kind_name
        self.kind = KINDS[kind_name]
        self.router = router
        self._slot = _slot(module, self.kind)
        self._shadowed = vars(module).get(self._slot)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "kind": None, "tape": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, kind=KINDS[state["kind_name"]])

    @cached_property
    def top_k(self) -> int:
        return int(self.router.routing["top_k"])

    @property
    def is_replaced(self) -> bool:
        """Whether something else stood in for the method before."""
        return self._shadowed is not None and self._shadowed != self.original

    @property
    def original(self) -> Any:
        return getattr(type(self.module), self.kind.method).__get__(self.module)

    @property
    def stand_in(self) -> Any:
        """A bound method: the compiler guards on any other callable's identity, layer by layer."""
        return getattr(self, self.kind.call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """In a model that 0.1.0 pickled, the site itself stands in."""
        return self.stand_in(*args, **kwargs)

    def refuse_a_random_rule(self) -> None:
        if self.kind.call == "phi" and self.module.training:
            raise UnsupportedError(
                f"{self.name} draws its experts at random in training mode, by its own code, so "
                "its routes can't be recorded or replayed there: call eval() on it or on the model"
            )

    def project(self, rows: Tensor) -> tuple[Tensor, torch.dtype]:
        """The gate's product, and the type that the class's own product has."""
        if self.exact_gate is not None:
            gate, holder = self.exact_gate
            if gate.holder(self.module) is holder:
                weight, bias = holder.weight, holder.bias if gate.has_bias else None
                logits = self.router.logits(rows, gate_weight=weight, gate_bias=bias)
                return logits, gate.dtype or weight.dtype
            if not is_compiling():
                message = f"the gate of {self.name} was replaced after patch: it is not exact now"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        logits = self.kind.project(self.module, rows)
        return logits, logits.dtype

    def install(self) -> None:
        vars(self.module)[self._slot] = self.stand_in

    def remove(self) -> None:
        attributes = vars(self.module)
        # accelerate may have moved the stand-in behind its wrapper since.
        for slot in [name for name, value in attributes.items() if _site_of(value) is self]:
            if self._shadowed is None and slot == self.kind.method:
                del attributes[slot]
            else:
                attributes[slot] = self._shadowed or self.original


def sites_of(model: nn.Module) -> list[Site]:
    values = (value for module in model.modules() for value in vars(module).values())
    return [site for site in map(_site_of, values) if site is not None]


def is_patched(router: nn.Module) -> bool:
    return any(map(_site_of, vars(router).values()))


def _site_of(attribute: object) -> Site | None:
    owner = attribute.__self__ if isinstance(attribute, MethodType) else attribute
    return owner if isinstance(owner, Site) else None


def _slot(module: nn.Module, kind: Kind) -> str:
    # accelerate's wrapper, which moves inputs and weights, calls the method under this name.
    wrapped = kind.method == "forward" and "_old_forward" in vars(module)
    return "_old_forward" if wrapped else kind.method
