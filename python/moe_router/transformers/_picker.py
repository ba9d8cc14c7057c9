"""Where a patched router gets its experts: from its own logits, a tape or its forward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moe_router import Router, UnsupportedError
from moe_router._torch.private import current_graph_task_id, without_dispatch_modes
from moe_router.transformers._recompute import (
    Scope,
    current_rerun,
    leave_with_checkpoints,
    refuse_if_unfollowed,
)


class Picker:
    """The part of a Site that turns logits into weights and ids."""

    name: str
    module: Any
    router: Router
    top_k: int
    ids_dtype: torch.dtype
    tape: tuple[Any, ...] | None = None
    """A Tape for each open block that records, replays or counts."""

    def pick(self, logits: Tensor, **tensors: Any) -> tuple[Tensor, Tensor]:
        if self.tape is None and (is_compiling() or current_graph_task_id() == -1):
            return self.route(logits, tensors)
        if is_compiling():
            _refuse_compiled_code()
        return _pick_in_scopes(self, logits, tensors)

    def route(
        self, logits: Tensor, tensors: dict[str, Any], forced_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if forced_ids is not None:
            tensors = {"forced_ids": forced_ids}
        weights, ids = self.router.route(logits, ids_dtype=self.ids_dtype, **tensors)
        return weights, ids.long()

    @property
    def is_taped(self) -> bool:
        """Whether a call that does not reach `pick` would be a wrong result."""
        if self.tape is not None or is_compiling():
            return self.tape is not None
        rerun = current_rerun.get()
        return rerun is not None and self.module in rerun.left


def _pick_in_scopes(site: Picker, logits: Tensor, tensors: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if len(logits) == 0:
        return site.route(logits, tensors)
    tapes = [tape for tape in site.tape or () if tape.is_current()]
    scopes: list[Scope] = [*tapes]
    forced = None
    if (rerun := current_rerun.get()) is not None and site.module in rerun.left:
        scopes.append(rerun)
        forced = rerun.next_ids(site.name, site.module, len(logits))
    if not scopes:
        refuse_if_unfollowed(site.name, site.module)
        return site.route(logits, tensors)
    # A selective checkpoint replays operators by their count, so it must not see our bookkeeping.
    with without_dispatch_modes(), torch.no_grad():
        calls = [(tape, tape.begin_call(site, len(logits))) for tape in tapes]
        for tape, call in calls:
            given = tape.ids_to_force(call, logits, tensors)
            forced = forced if given is None else given
    weights, ids = site.route(logits, tensors, forced)
    with without_dispatch_modes():
        routed = ids[:, : site.top_k].int() if forced is None else forced
        for tape, call in calls:
            tape.note(call, routed)
    for scope in scopes:
        if scope.aux_loss is not None:
            scope.aux_loss.note(routed)
    leave_with_checkpoints(scopes, site.module, weights, routed)
    return weights, ids


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_compiled_code() -> None:
    raise UnsupportedError(
        "compiled code can't record, replay or count, and runs eagerly only on the thread that "
        "opened the block: open it on the thread that calls the model"
    )
