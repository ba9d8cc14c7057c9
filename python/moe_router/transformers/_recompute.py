"""Gives a recomputation under gradient checkpointing the experts of its forward pass.

A checkpoint runs its function again during backward, perhaps long after the replay block has ended
and after other micro-batches. It tells the function nothing, but autograd numbers its nodes in the
order in which they were made, and the node whose backward is running dates the forward pass:

    use_reentrant=True     [node: the checkpoint itself]  router  experts ...
    use_reentrant=False    router  experts ...  [node: the checkpoint's last that saved a tensor]

This serves transformers' checkpointing, torch's wrappers and checkpoints written by hand alike.
Private names of torch's autograd are gathered here.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from moe_router import InvalidArgumentError, UnsupportedError

# Tells one backward pass from another. It is -1 outside any.
backward_pass: Callable[[], int] = torch._C._current_graph_task_id
_next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
# From torch 2.8. Before, each call with gradients is taken to be in a checkpoint of its own.
_saved_tensors_hooks: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
# A selective checkpoint replays operators by their count, so it must not see our bookkeeping.
unseen_by_checkpoints: Callable[[], Any] = _disable_current_modes

_serial = itertools.count()
_ledgers: weakref.WeakValueDictionary[int, Ledger] = weakref.WeakValueDictionary()
# A reentrant checkpoint around a whole model shows us no node that could keep its ledger alive.
_without_a_graph: deque[Ledger] = deque(maxlen=64)
_eager_backward: weakref.WeakSet[Iterator[None]] = weakref.WeakSet()


@dataclass
class _Visit:
    """A router's calls within one checkpoint. Each call in a reentrant one is a visit."""

    node_number: int
    reentrant: bool
    checkpoint: weakref.ref[Any] | None
    ids: list[Tensor] = field(default_factory=list)


class Ledger:
    """The ids that one block recorded or forced inside checkpoints. Its graphs keep it alive."""

    any_made = False  # until then a router need not ask autograd whether it is being recomputed

    def __init__(self, is_patched: Callable[[nn.Module], bool]) -> None:
        Ledger.any_made = True
        self._is_patched = is_patched
        self._first_node = _next_node_number()
        self._end_node = math.inf
        self._backward_pass = backward_pass()
        self._entered = self._first_node
        self._visits: dict[nn.Module, list[_Visit]] = defaultdict(list)
        self._recomputed: Counter[tuple[int, int, nn.Module]] = Counter()
        self._needs_a_graph = False
        self.last_backward: int | None = None
        _ledgers[next(_serial)] = self

    def enter_router(self, *_call: object) -> None:
        """A forward pre-hook, since a node of the router's gate can start a recomputation."""
        self._entered = _next_node_number()

    def note(self, router: nn.Module, ids: Tensor) -> None:
        """Keeps the ids if this call may be recomputed."""
        reentrant = _in_reentrant_checkpoint()
        checkpoint = None if reentrant else _open_checkpoint()
        cannot_tell = _saved_tensors_hooks is None and torch.is_grad_enabled()
        if not (reentrant or checkpoint or cannot_tell):
            return
        visits = self._visits[router]
        if not (checkpoint and visits and visits[-1].checkpoint == checkpoint):
            visits.append(_Visit(self._entered, reentrant, checkpoint))
        visits[-1].ids.append(ids)
        self._needs_a_graph = True

    def join_graph(self, _block: nn.Module, _args: object, output: object) -> None:
        """A forward hook for the modules around the routers."""
        if not self._visits or backward_pass() != self._backward_pass:
            return  # a recomputation's graph is gone again at once
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(self._enter_backward)
                self._needs_a_graph = False

    def _enter_backward(self, _gradients: object) -> None:
        if not all(map(self._is_patched, self._visits)):
            raise InvalidArgumentError(
                "the model was unpatched before backward, so its checkpoints would be recomputed "
                "with other experts: call backward first"
            )
        self.last_backward = backward_pass()
        _stay_eager_until_backward_ends()

    def close(self) -> None:
        self._end_node = _next_node_number()
        if self._needs_a_graph:
            _without_a_graph.append(self)

    def covers(self, router: nn.Module, node: Any) -> bool:
        return router in self._visits and self._first_node <= node._sequence_nr() < self._end_node

    def ids_for(self, router: nn.Module, node: Any) -> Tensor | None:
        number, visits = node._sequence_nr(), self._visits[router]
        earlier = [visit for visit in visits if visit.node_number <= number]
        later = visits[len(earlier) :]
        if isinstance(node, BackwardCFunction) and later and later[0].reentrant:
            if _in_reentrant_checkpoint() or _open_checkpoint():
                raise UnsupportedError(
                    "replay can't follow a checkpoint inside a reentrant one: "
                    "give the outer one use_reentrant=False"
                )
            calls = [visit.ids[0] for visit in later]
        elif earlier:
            calls = earlier[-1].ids
        else:
            return None
        key = backward_pass(), number, router
        self._recomputed[key] += 1
        # Nested checkpoints each run the router again for the same node.
        return calls[(self._recomputed[key] - 1) % len(calls)]


def ids_of_forward_pass(router: nn.Module) -> Tensor | None:
    """The ids of the call that is now being recomputed, if it was recorded or replayed."""
    node = torch._C._current_autograd_node()
    ledgers = [each for each in list(_ledgers.values()) if each.covers(router, node)]
    if len(ledgers) > 1:  # each thread numbers its nodes from 0
        ledgers = [each for each in ledgers if each.last_backward == backward_pass()]
        if len(ledgers) != 1:
            raise UnsupportedError(
                "replay can't tell the checkpoints of several threads apart in one backward: "
                "run the forward passes on one thread"
            )
    return ledgers[0].ids_for(router, node) if ledgers else None


def _stay_eager_until_backward_ends() -> None:
    """The forward pass ran eagerly, and compiled code inside a checkpoint would route afresh."""

    def stance() -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"):
            yield

    def end() -> None:
        _eager_backward.discard(held)
        next(held, None)

    if not _eager_backward:
        # A backward that fails drops its callbacks, which closes the generator too.
        next(held := stance())
        _eager_backward.add(held)
        torch.autograd.Variable._execution_engine.queue_callback(end)


def _in_reentrant_checkpoint() -> bool:
    """An autograd.Function's forward also turns forward-mode AD off, which no_grad does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _open_checkpoint() -> weakref.ref[Any] | None:
    """The hook by which the innermost non-reentrant checkpoint drops saved tensors.

    It holds the graph, which holds the ledger, so the reference must be weak.
    """
    pack, _unpack = (_saved_tensors_hooks and _saved_tensors_hooks(True)) or (None, None)
    is_checkpoints = getattr(pack, "__module__", "") == "torch.utils.checkpoint"
    return weakref.ref(pack) if is_checkpoints else None
