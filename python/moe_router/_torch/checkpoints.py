"""Finds the activation checkpoints that are open around the caller."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from moe_router._torch import private

HIDDEN_FUNCTION = object()
"""An autograd.Function whose forward is running, but takes no ctx."""


@dataclass(frozen=True)
class OtherHooks:
    """Saved-tensor hooks that offload, or that belong to someone else's kind of checkpoint."""

    pack: object


def open_checkpoints() -> list[Any]:
    """The ctx of each reentrant one, the frame of each other one, and the two kinds above."""
    if torch.is_inference_mode_enabled():
        return []
    found = [each for each in _by_hooks() if each is not None]
    # An autograd.Function's forward turns forward-mode AD off, which no_grad does not.
    if not private.is_forward_grad_enabled():
        found += list(_function_contexts()) or [HIDDEN_FUNCTION]
    return found


def recompute_within(checkpoint: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    def within(function: Callable[[], Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with context():
                return function()(*args)

        return run

    if isinstance(checkpoint, BackwardCFunction):
        # A strong reference would keep the graph alive.
        for name in private.BACKWARD_METHODS:
            if hasattr(checkpoint, name):
                setattr(checkpoint, name, within(weakref.WeakMethod(getattr(checkpoint, name))))
    else:
        recompute = getattr(checkpoint, private.RECOMPUTE)
        setattr(checkpoint, private.RECOMPUTE, within(lambda: recompute))


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe().f_back  # type: ignore[union-attr]
    while frame is not None:
        yield frame
        frame = frame.f_back


def _function_contexts() -> Iterator[BackwardCFunction]:
    for frame in callers():
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(first, BackwardCFunction):
                yield first


def _by_hooks() -> Iterator[Any]:
    if private.top_saved_tensors_hooks is None:
        yield from _without_seeing_hooks()
        return
    for pack in _pack_hooks():
        if getattr(pack, "__module__", None) != private.CHECKPOINT_MODULE:
            yield OtherHooks(pack)
        elif not private.is_recomputation_hook(pack):
            yield private.checkpoint_of_hook(pack) or OtherHooks(pack)


def _pack_hooks() -> list[Any]:
    """torch shows only the innermost pair, and offloading may lie over a checkpoint's."""
    pairs = []
    while (pair := private.top_saved_tensors_hooks(True)) is not None:
        pairs.append(pair)
        private.pop_saved_tensors_hooks()
    for pair in reversed(pairs):
        private.push_saved_tensors_hooks(*pair)
    return [pack for pack, _unpack in pairs]


def _without_seeing_hooks() -> Iterator[Any]:
    """Before torch 2.8. Any hooks may be there, and `checkpoint` is found among the callers."""
    if torch.is_grad_enabled():
        yield OtherHooks(object())
    yield from filter(None, map(private.checkpoint_of_caller, callers()))
