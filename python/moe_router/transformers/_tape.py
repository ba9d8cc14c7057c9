"""A block that follows a patched model's passes, since a router does not know whose rows it has."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router._torch.private import current_graph_task_id, without_dispatch_modes
from moe_router.transformers._eager import eager_on_this_thread
from moe_router.transformers._ids import track_name
from moe_router.transformers._passes import Generation, Pass
from moe_router.transformers._places import find
from moe_router.transformers._recompute import Scope, current_rerun
from moe_router.transformers._site import Site, is_patched, sites_of
from moe_router.transformers._wrapping import is_wrapped, wrapping


@dataclass(frozen=True)
class Call:
    """One call of a router."""

    site: Site
    track: str
    batch: int
    positions: int
    mask: Tensor | None
    """Flat, and False for padding."""


class Tape(Scope):
    keeps_routes = True
    """Only one such block may be open on a model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(is_patched)
        self.sites = sites_of(model)
        if not self.sites:
            raise InvalidArgumentError(
                "no router of this model is patched: call patch(model) first"
            )
        for site in self.sites:
            if self.keeps_routes and any(tape.keeps_routes for tape in site.tape or ()):
                raise InvalidArgumentError("this model is already recording or replaying")
            site.refuse_a_random_rule()
        self.num_experts: dict[str, int] = {
            site.name: site.router.routing["num_experts"] for site in self.sites
        }
        by_module = {site.module: site for site in self.sites}
        places = find(model, by_module.__contains__)
        self._owners = {by_module[place.module]: place.owner for place in places}
        self._blocks = list(dict.fromkeys(block for place in places for block in place.around))
        self.models: list[nn.Module] = [b for b in self._blocks if isinstance(b, PreTrainedModel)]
        self._began_in = current_graph_task_id(), current_rerun.get()
        self._generation = Generation()
        self._passes = [Pass()]  # the first is for a router that is called by itself
        self._one_pass = threading.RLock()
        self._text_owner: list[nn.Module | None] = []
        self._batch_shape = (1, 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self.close)
            undo.enter_context(eager_on_this_thread())
            for block in self._blocks:
                undo.enter_context(wrapping(block, partial(self._call_block, block)))
            if self.aux_loss is not None:
                for model in self.aux_loss.models:
                    undo.enter_context(wrapping(model, self.aux_loss.wrapper))
            for site in self.sites:
                site.tape = (*(site.tape or ()), self)
                undo.callback(self._leave, site)
            yield

    def is_current(self) -> bool:
        """It is not during a recomputation, unless the block itself is being recomputed."""
        return self._began_in == (current_graph_task_id(), current_rerun.get())

    def begin_call(self, site: Site, num_tokens: int) -> Call:
        step, owner = self._passes[-1], self._owners[site]
        if not step.calls:
            self._generation.complete(step)
            if self._is_text(step, owner):
                self.begin_text(step)
        if owner is not None and not is_wrapped(owner):
            raise UnsupportedError("compile() was called within the block: call it before")
        track = track_name(site.name, step.calls[site.name])
        step.calls[site.name] += 1
        batch, positions = self._batch_shape
        if batch * positions != num_tokens:
            batch, positions = 1, num_tokens
        return Call(site, track, batch, positions, step.mask_for(site.name, num_tokens))

    def begin_text(self, step: Pass) -> None:
        """Called before the first router of each pass over the tokens that routes keep."""

    def ids_to_force(self, call: Call, logits: Tensor, tensors: dict[str, Any]) -> Tensor | None:
        return None

    def note(self, call: Call, ids: Tensor) -> None:
        """Called with the experts that will run."""

    def _leave(self, site: Site) -> None:
        site.tape = tuple(tape for tape in site.tape or () if tape is not self) or None

    def _is_text(self, step: Pass, owner: nn.Module | None) -> bool:
        """Of several models with routers, it is the first to run on token ids."""
        if step.shape is None:
            return False
        if not self._text_owner and (
            step.token_ids is not None or len(set(self._owners.values())) == 1
        ):
            self._text_owner = [owner]
        return self._text_owner == [owner]

    def _call_block(
        self,
        block: nn.Module,
        call: Callable[[], Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if not self.is_current():
            return call()
        if not self._one_pass.acquire(blocking=False):
            raise UnsupportedError(
                "two threads run this model at once, so their routes would mix: "
                "give each a copy of the model and a block of its own"
            )
        depth = len(self._passes)
        try:
            hidden = args[0] if args else kwargs.get("hidden_states")
            if isinstance(hidden, Tensor) and hidden.ndim >= 3:
                self._batch_shape = hidden.shape[0], hidden.shape[1]
            if depth == 1:
                self._check_still_patched()
            if depth == 1 or isinstance(block, PreTrainedModel):
                with without_dispatch_modes():
                    self._passes.append(Pass.of(block, args, kwargs, self._passes[-1]))
            return call()
        finally:
            del self._passes[depth:]
            self._one_pass.release()

    def _check_still_patched(self) -> None:
        for site in self.sites:
            if site not in sites_of(site.module):
                raise InvalidArgumentError(
                    f"{site.name} was unpatched or patched again within the block: do that outside"
                )
