"""Runs a router's class beside our stand-in, on made-up weights and tokens.

Classes change between releases of transformers, and a module's attributes can be changed without
its config. The real weights would hide that where they are tiny or 16 bits wide, and can't be read
where they are sharded or offloaded.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_router import InvalidArgumentError, RouterError
from moe_router._torch import private
from moe_router.transformers import _calls, _stock
from moe_router.transformers._calls import AnySite

_TOKENS = 128
_NEAR_TIES = 1  # the tokens for which two keys may be within rounding of each other


class Draws:
    """Normal f32 numbers that leave torch's own generator alone."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.device = device

    def __call__(self, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return drawn.to(self.device)


@torch.no_grad()
def try_router(site: AnySite, hidden_size: int) -> str | None:
    """The reason to leave the module alone, if there is one."""
    draw, trial = Draws(site.device), copy.copy(site)
    read = {*_stock.names_read(site.module, site.kind.method), "parametrizations"}
    trial.module, trial.exact_gate = _twin(site.module, draw, read), None
    arguments = list(_arguments(trial, hidden_size, draw))
    with private.without_autocast():
        try:
            wanted = trial.original(*arguments)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            return f"its own {site.kind.method} fails on trial tokens ({reason})"
        try:
            differing = _count_differing(site, site.kind.call(trial, *arguments), wanted)
        except (InvalidArgumentError, _calls.UnservedError) as error:
            return f"it is not built as its config says ({error})"
        except RouterError:
            raise
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            return f"it is not as this release of moe-router knows it ({error})"
    if differing > _NEAR_TIES:
        return f"on {differing} of {_TOKENS} trial tokens it does not route as its config says"
    return None


@torch.no_grad()
def try_outputs(
    ours: Callable[..., Any], own: Callable[..., Any], arguments: tuple[Tensor, ...]
) -> str | None:
    """The reason to leave experts alone, if there is one. They run on their real weights."""
    try:
        wanted = own(*arguments)
    except Exception as error:
        return f"its own forward fails on a trial token ({type(error).__name__}: {error})"
    try:
        found = ours(*arguments)
    except RouterError:
        raise
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        return f"it is not as this release of moe-router knows it ({error})"
    found, wanted = (each[0] if isinstance(each, tuple) else each for each in (found, wanted))
    is_alike = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    # Loose enough for 16 bits, and false of NaN.
    if is_alike and (found.float() - wanted.float()).norm() <= 0.05 * wanted.float().norm():
        return None
    return "on a trial token its own forward gives another result, or NaN"


def _twin(module: nn.Module, draw: Draws, children: set[str] | None = None) -> nn.Module:
    """The same class and settings in eval mode, with made-up tensors and no hooks."""
    twin: nn.Module = object.__new__(type(module))
    vars(twin).update(vars(module))
    vars(twin).pop("forward", None)
    nn.Module.__init__(twin)
    twin.training = False
    own, twins = vars(module), vars(twin)
    for name, tensor in (own[private.PARAMETERS] | own[private.BUFFERS]).items():
        twins[private.BUFFERS][name] = None if tensor is None else _made_up(name, tensor, draw)
    for name, child in own[private.CHILDREN].items():
        if child is None or (children is not None and name not in children):
            continue
        if hasattr(child, "in_features"):  # perhaps quantized or wrapped, which both sides call
            linear: Any = child
            has_bias = getattr(linear, "bias", None) is not None
            child = nn.Linear(linear.in_features, linear.out_features, has_bias, device="meta")
        twins[private.CHILDREN][name] = _twin(child, draw)
    return twin


def _made_up(name: str, tensor: Tensor, draw: Draws) -> Tensor:
    shape = getattr(tensor, "ds_shape", tensor.shape)  # ZeRO-3 keeps the real one there
    if name == "tid2eid":
        return torch.arange(shape[1], device=draw.device).repeat(_TOKENS, 1)
    if "bias" in name:
        return 0.1 * draw(*shape)
    return 1.5 * shape[-1] ** -0.5 * draw(*shape) if len(shape) > 1 else 1 + 0.1 * draw(*shape)


def _arguments(site: AnySite, hidden_size: int, draw: Draws) -> Iterator[Tensor | None]:
    routing = site.router.routing
    for name in inspect.signature(site.original).parameters:
        if name == "hidden_states":
            rows = draw(_TOKENS, hidden_size)
            yield rows[None] if site.kind.batched else rows
        elif name == "router_logits":
            yield draw(_TOKENS, routing["num_experts"])
        elif name == "input_ids":
            yield torch.arange(_TOKENS, device=site.device)
        elif name.endswith("bias") and routing["use_correction_bias"]:
            yield 0.1 * draw(routing["num_experts"])
        else:
            yield None


def _count_differing(site: AnySite, ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> int:
    """The tokens with other ids, or with any number that is off or NaN."""
    same = torch.ones(_TOKENS, dtype=torch.bool, device=site.device)
    for found, wanted in zip(_by_token(site, ours), _by_token(site, theirs), strict=True):
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return _TOKENS
        rtol = 1e-4 if found.is_floating_point() else 0
        same &= found.isclose(wanted, rtol=rtol, atol=1e-7).reshape(_TOKENS, -1).all(1)
    return int((~same).sum())


def _by_token(site: AnySite, results: tuple[Any, ...]) -> list[Tensor]:
    """With each token's slots in the order of their ids, since the order is no part of a rule."""
    if site.kind.call is _calls.jetmoe:
        _, tokens, weights, sizes, logits = results
        ids = torch.repeat_interleave(tokens.new_tensor(sizes))
        return [logits, torch.zeros_like(logits).index_put((tokens, ids), weights)]
    ordered = list(results)
    for at, result in enumerate(results):
        if not result.is_floating_point():
            ordered[at], order = result.sort(stable=True)
            ordered[at - 1] = results[at - 1].gather(1, order)
    return ordered
