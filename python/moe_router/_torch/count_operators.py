"""Adds to the caller's expert_load after a call that torch differentiates or traces."""

import functools
from collections.abc import Callable

import torch

from moe_router._torch import arrays, private
from moe_router._torch.counts import add_on_stream, begin, is_noted, note, refuse_changed_load


def add(load: torch.Tensor, counts: torch.Tensor) -> None:
    """torch.compile traces this function."""
    if torch.compiler.is_dynamo_compiling() or not _is_eager(load):
        # Two operators, since a compiler may give the second a copy in the place of `load`.
        recount = torch.ops.moe_router.is_recount.default(load)
        torch.ops.moe_router.add_counts.default(load, counts, recount)
    elif begin(load):
        _add_atomically(load, counts)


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
        return _flag(is_noted(load))
    note(load)
    return _flag(False)


def _add(load: torch.Tensor, counts: torch.Tensor, recount: torch.Tensor) -> None:
    if not recount:
        _add_atomically(load, counts)
        return
    # A graph changes the version itself, so only the values can show that the slots are gone.
    if (load < counts).any():
        refuse_changed_load()
    note(load)  # the graph's next call may see this copy in the place of the caller's tensor


def _add_atomically(load: torch.Tensor, counts: torch.Tensor) -> None:
    (_cpu_adder() if load.is_cpu else add_on_stream)(load, counts)


@functools.cache
def _cpu_adder() -> Callable[[torch.Tensor, torch.Tensor], None]:
    return arrays.on_cpu().add_counts
