"""Finds the activation checkpoints that are open around the caller, by torch's private names."""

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

_CHECKPOINT_MODULE = "torch.utils.checkpoint"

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
        # The engine looks these up on the instance. A strong reference would keep the graph alive.
        for name in ("apply", "apply_boxed"):
            if hasattr(checkpoint, name):
                setattr(checkpoint, name, within(weakref.WeakMethod(getattr(checkpoint, name))))
    else:
        recompute = checkpoint.recompute_fn
        checkpoint.recompute_fn = within(lambda: recompute)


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
        if getattr(pack, "__module__", None) != _CHECKPOINT_MODULE:
            yield OtherHooks(pack)
        elif not pack.__qualname__.startswith("_recomputation_hook"):
            cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
            yield cells["frame"].cell_contents if "frame" in cells else OtherHooks(pack)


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
    for frame in callers():
        if frame.f_globals.get("__name__") == _CHECKPOINT_MODULE and "gen" in frame.f_locals:
            yield frame.f_locals["gen"].gi_frame.f_locals["new_frame"]
