"""Gives a recomputation under gradient checkpointing the experts of its forward pass.

A checkpoint runs its function again during backward, perhaps long after the replay block has ended
and after other micro-batches. So a router leaves its ids with each checkpoint that is open around
it. They live as long as that checkpoint's graph, and are handed back while it runs again.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router._torch import checkpoints, private
from moe_router.transformers._aux_loss import AuxLoss
from moe_router.transformers._eager import eager_on_this_thread
from moe_router.transformers._wrapping import wrapping

_PICKS = "moe_router_picks"  # a checkpoint's attribute

current_rerun: ContextVar[Rerun | None] = ContextVar("current_rerun", default=None)
_unfollowed: weakref.WeakSet[_Unfollowed] = weakref.WeakSet()


class Scope:
    """A block or a rerun. It answers for the checkpoints that are opened within it."""

    aux_loss: AuxLoss | None = None

    def __init__(self, is_patched: Callable[[nn.Module], bool]) -> None:
        self.is_patched = is_patched
        self.outside = checkpoints.open_checkpoints()
        self.unfollowed = _Unfollowed()

    def close(self) -> None:
        self.unfollowed.end_node = private.next_sequence_nr()
        self.outside = []


class _Unfollowed:
    """A scope's calls under saved-tensor hooks that are not torch's checkpoint's.

    Those mostly offload, but may recompute. Autograd numbers its nodes in the order in which they
    are made, so the node that asks for a recomputation tells whether it is of these calls.
    """

    def __init__(self) -> None:
        self.routers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.first_node = private.next_sequence_nr()
        self.end_node = math.inf

    def note(self, router: nn.Module, weights: Tensor) -> None:
        self.routers.add(router)
        _unfollowed.add(self)
        node: Any = weights.grad_fn
        if node is not None:
            node.metadata[self] = None  # the graph keeps this alive


class _Picks:
    """The ids of the routers' calls within one checkpoint."""

    def __init__(self, is_patched: Callable[[nn.Module], bool]) -> None:
        self.is_patched = is_patched
        self.ids: dict[nn.Module, list[Tensor]] = defaultdict(list)
        self.replaying_models: dict[nn.Module, None] = {}

    @contextmanager
    def rerun(self) -> Iterator[None]:
        if not all(map(self.is_patched, self.ids)):
            raise InvalidArgumentError(
                "the model was unpatched before backward, so its checkpoints would be recomputed "
                "with other experts: call backward first"
            )
        rerun = Rerun(self)
        with ExitStack() as undo:
            undo.callback(rerun.close)
            undo.callback(current_rerun.reset, current_rerun.set(rerun))
            # The forward pass ran eagerly, and compiled code would route afresh.
            undo.enter_context(eager_on_this_thread())
            for model in rerun.aux_loss.models:
                undo.enter_context(wrapping(model, rerun.aux_loss.wrapper))
            yield


class Rerun(Scope):
    aux_loss: AuxLoss

    def __init__(self, picks: _Picks) -> None:
        super().__init__(picks.is_patched)
        self.aux_loss = AuxLoss(list(picks.replaying_models))
        self.left = {router: iter(calls) for router, calls in picks.ids.items()}

    def next_ids(self, name: str, router: nn.Module, num_tokens: int) -> Tensor:
        ids = next(self.left[router], None)
        if ids is None or len(ids) != num_tokens:
            raise UnsupportedError(
                f"a checkpoint recomputes {name} on {num_tokens} tokens, where its forward pass "
                f"had {'no further call' if ids is None else len(ids)}, so the experts of that "
                "pass can't be given to it"
            )
        return ids


def leave_with_checkpoints(
    scopes: list[Scope], router: nn.Module, weights: Tensor, ids: Tensor
) -> None:
    for checkpoint in checkpoints.open_checkpoints():
        owners = [scope for scope in scopes if checkpoint not in scope.outside]
        if not owners:
            continue
        if checkpoint is checkpoints.HIDDEN_FUNCTION:
            raise UnsupportedError(
                "a router runs inside an autograd.Function whose forward takes no ctx, so its "
                "recomputation can't be given the same experts: use torch.utils.checkpoint"
            )
        if isinstance(checkpoint, checkpoints.OtherHooks):
            owners[0].unfollowed.note(router, weights)
            continue
        picks = _picks_of(checkpoint, owners[0])
        picks.ids[router].append(ids)
        for scope in owners:
            if scope.aux_loss is not None:
                picks.replaying_models.update(dict.fromkeys(scope.aux_loss.models))


def _picks_of(checkpoint: Any, scope: Scope) -> _Picks:
    picks: _Picks | None = getattr(checkpoint, _PICKS, None)
    if picks is None:
        setattr(checkpoint, _PICKS, picks := _Picks(scope.is_patched))
        checkpoints.recompute_within(checkpoint, picks.rerun)
    return picks


def refuse_if_unfollowed(name: str, router: nn.Module) -> None:
    """For a call during backward that no checkpoint has ids for."""
    number = private.current_node_number()
    for each in list(_unfollowed):
        if router in each.routers and each.first_node <= number < each.end_node:
            raise UnsupportedError(
                f"{name} is recomputed by saved-tensor hooks that moe-router does not know, so it "
                "can't be given the experts of its forward pass: use torch.utils.checkpoint"
            )
