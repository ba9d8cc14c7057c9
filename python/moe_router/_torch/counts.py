"""Adding a call's counts to the caller's expert_load: atomically, and not in a recomputation.

A checkpoint runs its code again during backward. A tensor that was counted into before has those
slots already. One that the recomputation has just made needs them.
"""

import threading
import weakref
from typing import NoReturn

import torch

from moe_router._errors import UnsupportedError
from moe_router._torch import private

# The version that our last call left each tensor with. None after a graph, which changes it too.
_versions: weakref.WeakKeyDictionary[object, int | None] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def begin(load: torch.Tensor) -> bool:
    """Whether an eager call should add to `load`. If so, it counts as written."""
    if load.is_inference():
        return True
    storage = load.untyped_storage()
    with _lock:
        in_backward = private.current_graph_task_id() != -1
        if in_backward and storage in _versions:
            if _versions[storage] not in (None, private.version_of(load)):
                refuse_changed_load()
            return False
        private.increment_version((load,))
        if not in_backward:
            _versions[storage] = private.version_of(load)
    return True


def refuse_changed_load() -> NoReturn:
    raise UnsupportedError(
        "expert_load was changed between a checkpoint's forward pass and its recomputation, so "
        "there is no telling whether it holds these slots. Clear it before the checkpoint or after "
        'backward, or use emit="expert_load"'
    )


def note(load: torch.Tensor) -> None:
    """A graph has counted into it."""
    _versions[load.untyped_storage()] = None


def is_noted(load: torch.Tensor) -> bool:
    return load.untyped_storage() in _versions


def add_on_stream(load: torch.Tensor, counts: torch.Tensor) -> None:
    """On a GPU index_add_ is atomic, and add_ is not. `data` leaves the version to `begin`."""
    experts = torch.arange(len(load), device=load.device)
    load.data.index_add_(0, experts, counts.to(load.dtype))
