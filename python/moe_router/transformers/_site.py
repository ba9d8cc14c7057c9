"""One router module of a model, while moe-router stands in for its method."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from moe_router import Router, RouterError
from moe_router.transformers._kinds import KINDS, Kind

_PROBE_ROWS = 16


class Tape(Protocol):
    """What records or replays routes."""

    def ids_to_force(self, site: Site, rows: int) -> Tensor | None: ...

    def picked(self, site: Site, ids: Tensor) -> None: ...


class Site:
    """Shadows the method in the module's own __dict__.

    The module keeps its class, parameters, buffers and hooks, and a copy of it gets a copy of this.
    """

    def __init__(self, name: str, module: nn.Module, kind_name: str, router: Router) -> None:
        self.name = name
        self.module: Any = module
        self.kind_name = kind_name
        self.router = router
        self.tape: Tape | None = None
        self._slot = _slot(module, self.kind)
        self._shadowed = vars(module).get(self._slot)

    @property
    def kind(self) -> Kind:
        return KINDS[self.kind_name]

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.kind.call(self, *args, **kwargs)

    def pick(self, logits: Tensor, **tensors: Any) -> tuple[Tensor, Tensor]:
        forced = None if self.tape is None else self.tape.ids_to_force(self, logits.shape[0])
        if forced is not None:
            tensors = {
                "forced_ids": forced.to(logits.device),
                "expert_scale": tensors.get("expert_scale"),
            }
        weights, ids = self.router.route(logits, ids_dtype=torch.int64, **tensors)
        if self.tape is not None:
            self.tape.picked(self, ids)
        return weights, ids

    def install(self) -> None:
        vars(self.module)[self._slot] = self

    def remove(self) -> None:
        if vars(self.module).get(self._slot) is not self:
            return
        if self._shadowed is None:
            del vars(self.module)[self._slot]
        else:
            vars(self.module)[self._slot] = self._shadowed

    def objection(self, hidden_size: int, dtype: torch.dtype) -> str | None:
        """Why this must not stand in for the module, if there is a reason.

        It tries both on a few rows: classes change between releases of transformers, and a
        module's attributes can be changed without its config.
        """
        original = getattr(type(self.module), self.kind.method).__get__(self.module)
        if self._shadowed is not None and self._shadowed != original:
            return f"something else has already replaced its {self.kind.method}"
        if any(map(_is_elsewhere, (*self.module.parameters(), *self.module.buffers()))):
            return None  # it only runs inside its model, which gathers its weights
        try:
            arguments = list(self._probe_arguments(original, hidden_size, dtype))
            with torch.no_grad():
                wanted = original(*arguments)
        except Exception as error:
            return (
                f"its own {self.kind.method} fails on trial rows ({type(error).__name__}: {error})"
            )
        try:
            with torch.no_grad():
                agrees = _agree(self(*arguments), wanted)
        except RouterError:
            raise
        except (AttributeError, RuntimeError, TypeError) as error:
            return f"its class is not as this release of moe-router knows it ({error})"
        return None if agrees else "on trial rows it does not route as its config says"

    def _probe_arguments(
        self, original: Callable[..., Any], hidden_size: int, dtype: torch.dtype
    ) -> Iterator[Tensor | None]:
        routing, device = self.router.routing, self.router.device
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

        for name in inspect.signature(original).parameters:
            if name == "hidden_states":
                rows = draw(_PROBE_ROWS, hidden_size)
                yield rows[None] if self.kind.batched else rows
            elif name == "router_logits":
                yield draw(_PROBE_ROWS, routing["num_experts"])
            elif name == "input_ids":
                yield torch.zeros(_PROBE_ROWS, dtype=torch.int64, device=device)
            elif name.endswith("bias") and routing["use_correction_bias"]:
                yield draw(routing["num_experts"]).float()
            else:
                yield None


def sites_of(model: nn.Module) -> list[Site]:
    return [
        value
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Site)
    ]


def _is_elsewhere(weight: Tensor) -> bool:
    """Whether it is offloaded, or sharded as a DTensor, by FSDP or by DeepSpeed's ZeRO-3."""
    marks = ("device_mesh", "_fsdp_flattened", "ds_id")
    return weight.is_meta or any(hasattr(weight, mark) for mark in marks)


def _slot(module: nn.Module, kind: Kind) -> str:
    # accelerate's wrapper, which moves inputs and weights, calls the method under this name.
    wrapped = kind.method == "forward" and "_old_forward" in vars(module)
    return "_old_forward" if wrapped else kind.method


def _agree(ours: tuple[Any, ...], theirs: object) -> bool:
    if not isinstance(theirs, tuple) or len(ours) != len(theirs):
        return False
    return all(map(_alike, ours, theirs))


def _alike(ours: object, theirs: object) -> bool:
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return type(ours) is type(theirs)
    if ours.shape != theirs.shape or ours.is_floating_point() != theirs.is_floating_point():
        return False
    if not ours.is_floating_point():
        return True
    # Loose, and on most rows only: a class that scores in 16 bits rounds some rows to other picks.
    ours, theirs = ours.float().sort().values, theirs.float().sort().values
    close = torch.isclose(ours, theirs, rtol=0.05, atol=1e-4, equal_nan=True)
    return bool(close.all(-1).float().mean() >= 0.5)
