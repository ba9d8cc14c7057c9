"""Standing in for a method of one module, which keeps its class, parameters, buffers and hooks."""

from __future__ import annotations

from types import MethodType
from typing import Any, TypeVar

from torch import nn

from moe_router._torch.private import REPLICATE

_Shadow = TypeVar("_Shadow", bound="Shadow")


class Shadow:
    """Puts its `forward` in the module's own __dict__. A copy of the module gets a copy of it."""

    module: Any
    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # accelerate's wrapper, which moves inputs and weights, calls the method under this name.
        wrapped = self.method == "forward" and "_old_forward" in vars(module)
        self._slot = "_old_forward" if wrapped else self.method
        self._shadowed = vars(module).get(self._slot)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def original(self) -> Any:
        return getattr(type(self.module), self.method).__get__(self.module)

    @property
    def is_replaced(self) -> bool:
        """Whether something else stood in for the method before."""
        return self._shadowed is not None and self._shadowed != self.original

    def replicate(self) -> nn.Module:
        """nn.DataParallel copies the module's __dict__, and with it our tie to the original."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        self._remove_from(replica)
        return replica

    def install(self) -> None:
        # A bound method: the compiler guards on any other callable's identity, layer by layer.
        vars(self.module).update({self._slot: self.forward, REPLICATE: self.replicate})

    def remove(self) -> None:
        self._remove_from(self.module)

    def _remove_from(self, module: nn.Module) -> None:
        attributes = vars(module)
        # accelerate may have moved the stand-in behind its wrapper since.
        for slot in [name for name, value in attributes.items() if _owner(value) is self]:
            if slot == REPLICATE or (self._shadowed is None and slot == self.method):
                del attributes[slot]
            else:
                attributes[slot] = self._shadowed or self.original


def shadows_of(model: nn.Module, kind: type[_Shadow]) -> list[_Shadow]:
    owners = (_owner(value) for module in model.modules() for value in vars(module).values())
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, kind)))


def is_shadowed(module: nn.Module, kind: type[Shadow]) -> bool:
    return any(isinstance(_owner(value), kind) for value in vars(module).values())


def _owner(attribute: object) -> object:
    """In a model that 0.1.0 pickled, the shadow itself stands in."""
    return attribute.__self__ if isinstance(attribute, MethodType) else attribute
