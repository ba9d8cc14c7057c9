"""Runs a module beside its stand-in on a few rows, before `patch` takes it.

Classes change between releases of transformers, and a module's attributes can be changed without
its config. Each function here gives the reason to leave the module alone, if there is one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_router import Router, RouterError
from moe_router.transformers._experts import run_experts, up_projection
from moe_router.transformers._places import forward_class, is_elsewhere
from moe_router.transformers._site import Site

_ROUTER_ROWS = 16


def try_router(site: Site, hidden_size: int, dtype: torch.dtype) -> str | None:
    if _is_away(site.module):
        return None
    training, site.module.training = site.module.training, False  # Phi's training rule is random
    try:
        return _compare(
            site.stand_in,
            site.original,
            list(_router_arguments(site, hidden_size, dtype)),
            _routes_agree,
            f"its own {site.kind.method}",
            "on trial rows it does not route as its config says",
        )
    finally:
        site.module.training = training


def try_experts(experts: Any, router: Router) -> str | None:
    """One token and two experts, since a real layer's weights take a while to read."""
    if _is_away(experts):
        return None
    weight = getattr(experts, up_projection(experts))
    hidden = _Draws(weight.device, weight.dtype)(1, weight.shape[1 if experts.is_transposed else 2])
    ids = torch.tensor([[len(weight) - 1, 0]], device=weight.device)
    return _compare(
        lambda *arguments: run_experts(router, experts, *arguments),
        forward_class(experts).forward.__get__(experts),  # type: ignore[attr-defined]
        [hidden, ids, hidden.new_tensor([[0.75, 0.25]])],
        _outputs_agree,
        "its own forward",
        "on a trial row its own forward gives another result",
    )


def _is_away(module: nn.Module) -> bool:
    """Whether it only runs inside its model, which gathers its weights."""
    return any(map(is_elsewhere, (*module.parameters(), *module.buffers())))


@torch.no_grad()
def _compare(
    ours: Callable[..., Any],
    theirs: Callable[..., Any],
    arguments: list[Any],
    agree: Callable[[Any, Any], bool],
    their_name: str,
    difference: str,
) -> str | None:
    try:
        wanted = theirs(*arguments)
    except Exception as error:
        return f"{their_name} fails on trial rows ({type(error).__name__}: {error})"
    try:
        return None if agree(ours(*arguments), wanted) else difference
    except RouterError:
        raise
    except (AttributeError, RuntimeError, TypeError) as error:
        return f"it is not as this release of moe-router knows it ({error})"


class _Draws:
    """Normal numbers that leave torch's own generator alone."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._device, self._dtype = device, dtype

    def __call__(self, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=self._generator, device="cpu")
        return drawn.to(self._device, self._dtype)


def _router_arguments(site: Site, hidden_size: int, dtype: torch.dtype) -> Iterator[Tensor | None]:
    routing, device = site.router.routing, site.router.device
    draw = _Draws(device, dtype)
    for name in inspect.signature(site.original).parameters:
        if name == "hidden_states":
            rows = draw(_ROUTER_ROWS, hidden_size)
            yield rows[None] if site.kind.batched else rows
        elif name == "router_logits":
            yield draw(_ROUTER_ROWS, routing["num_experts"])
        elif name == "input_ids":
            yield torch.zeros(_ROUTER_ROWS, dtype=torch.int64, device=device)
        elif name.endswith("bias") and routing["use_correction_bias"]:
            yield draw(routing["num_experts"]).float()
        else:
            yield None


def _routes_agree(ours: tuple[Any, ...], theirs: object) -> bool:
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


def _outputs_agree(ours: Tensor, theirs: Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    # Loose enough for 16 bits, and true of NaN, which weights that are yet to be loaded may give.
    return not (ours.float() - theirs.float()).norm() > 0.05 * theirs.float().norm()
