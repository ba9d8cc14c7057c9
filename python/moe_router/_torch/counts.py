"""Adding a call's counts to the caller's expert_load: atomically, and not in a recomputation.

A checkpoint runs its code again during backward. A tensor that was counted into before has those
slots already. One that the recomputation has just made needs them.
"""

import functools
import threading
import weakref
from collections.abc import Callable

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
                raise UnsupportedError(
                    "expert_load was changed between a checkpoint's forward pass and its "
                    "recomputation, so there is no telling whether it holds these slots. Clear it "
                    'before the checkpoint or after backward, or use emit="expert_load"'
                )
            return False
        private.increment_version((load,))
        if not in_backward:
            _versions[storage] = private.version_of(load)
    return True


def add(load: torch.Tensor, counts: torch.Tensor) -> None:
    """For a call that torch differentiates or traces. torch.compile traces this function."""
    if torch.compiler.is_dynamo_compiling() or not _is_eager(load):
        # Two operators, since a compiler may give the second a copy in the place of `load`.
        recount = torch.ops.moe_router.is_recount.default(load)
        torch.ops.moe_router.add_counts.default(load, counts, recount)
    elif begin(load):
        _add_atomically(load, counts)


def add_on_stream(load: torch.Tensor, counts: torch.Tensor) -> None:
    """On a GPU index_add_ is atomic, and add_ is not. `data` leaves the version to `begin`."""
    experts = torch.arange(len(load), device=load.device)
    load.data.index_add_(0, experts, counts.to(load.dtype))


def define(library: torch.library.Library) -> None:
    for schema, real, fake in (
        ("is_recount(Tensor load) -> Tensor", _is_recount, lambda _: _flag(False)),
        ("add_counts(Tensor(a!) load, Tensor counts, Tensor recount) -> ()", _add, lambda *_: None),
    ):
        name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"moe_router::{name}", fake, lib=library)


def _is_eager(load: torch.Tensor) -> bool:
    watched = private.count_dispatch_modes() or private.is_jit_tracing()
    return type(load) in (torch.Tensor, torch.nn.Parameter) and not (watched or load.is_meta)


def _flag(value: bool) -> torch.Tensor:
    return torch.full((), value, device="cpu")


def _is_recount(load: torch.Tensor) -> torch.Tensor:
    if private.current_graph_task_id() != -1:
        return _flag(load.untyped_storage() in _versions)
    _versions[load.untyped_storage()] = None
    return _flag(False)


def _add(load: torch.Tensor, counts: torch.Tensor, recount: torch.Tensor) -> None:
    if recount:  # the graph's next call may see this copy in the place of the caller's tensor
        _versions[load.untyped_storage()] = None
    else:
        _add_atomically(load, counts)


def _add_atomically(load: torch.Tensor, counts: torch.Tensor) -> None:
    (_cpu_adder() if load.is_cpu else add_on_stream)(load, counts)


@functools.cache
def _cpu_adder() -> Callable[[torch.Tensor, torch.Tensor], None]:
    from moe_router._torch import arrays

    return arrays.on_cpu().add_counts
