"""Counting a patched model's load while it runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from moe_router.transformers._load import ExpertLoad, count_ids
from moe_router.transformers._tape import Call, Tape


@contextmanager
def count_load(model: nn.Module) -> Iterator[ExpertLoad]:
    """Gives the load of all passes within the block so far, in any batches, without padding.

    It may overlap `record` or `replay`, and counts the experts that ran, once.
    """
    counter = _Counter(model)
    with counter.running():
        yield counter.load


class _Counter(Tape):
    keeps_routes = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.load = ExpertLoad()

    def note(self, call: Call, ids: Tensor) -> None:
        counted = ids[:, 0] >= 0
        if call.mask is not None:
            counted &= call.mask.to(ids.device)
        self.load._add(call.site.name, count_ids(ids, counted, self.num_experts[call.site.name]))
