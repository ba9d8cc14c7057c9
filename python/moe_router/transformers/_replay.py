"""Recording the experts that a patched model picks, and making it pick them again."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_router import InvalidArgumentError
from moe_router.transformers._fit import fitted
from moe_router.transformers._ids import NO_ROUTE, track_name
from moe_router.transformers._places import find
from moe_router.transformers._recompute import Ledger, backward_pass, unseen_by_checkpoints
from moe_router.transformers._routes import Routes
from moe_router.transformers._site import Site, is_patched, sites_of


class Drift:
    """How far the model's own routing is from the replayed routes, over the passes so far."""

    def __init__(self) -> None:
        # Left on the device until someone reads them, so that a pass does not wait for it.
        self._counts: dict[str, Tensor] = {}

    @property
    def forced(self) -> dict[str, int]:
        """By router: the rows that took their experts from the routes."""
        return {track: int(counts[0]) for track, counts in self._counts.items()}

    @property
    def differing(self) -> dict[str, int]:
        """By router: those of them for which it would have picked another set of experts."""
        return {track: int(counts[1]) for track, counts in self._counts.items()}

    @property
    def rate(self) -> float:
        """The share of all forced rows that differ."""
        return sum(self.differing.values()) / max(1, sum(self.forced.values()))

    def __repr__(self) -> str:
        differing, forced = sum(self.differing.values()), sum(self.forced.values())
        return f"<Drift: the model would route {differing} of {forced} forced rows otherwise>"

    def _add(self, track: str, forced: Tensor, differing: Tensor) -> None:
        self._counts[track] = self._counts.get(track, 0) + torch.stack([forced, differing]).sum(1)


@contextmanager
def record(model: nn.Module) -> Iterator[Routes]:
    """Gives Routes that, once the block ends, hold every pick made within it.

    Each forward pass continues the positions of the one before, as the steps of `generate` do.
    """
    routes, recorder = Routes(), _Recorder(model)
    try:
        with ExitStack() as undo:
            recorder.attach(undo)
            yield routes
    finally:
        routes.ids.update({track: torch.cat(parts, 1) for track, parts in recorder.parts.items()})


@contextmanager
def replay(model: nn.Module, routes: Routes) -> Iterator[Drift]:
    """Within the block the model takes its experts from `routes`, weighed by its own scores.

    The positions may come in any number of forward passes, but all of them must come. The model
    itself routes rows of -1, and the last token that `generate` returned. `backward` may run
    within the block or after it.
    """
    player = _Player(model, routes)
    with ExitStack() as undo:
        player.attach(undo)
        yield player.drift
    player.check_finished()


class _Tape:
    """Follows the model's passes, since a router sees only rows and not whose they are."""

    def __init__(self, model: nn.Module) -> None:
        self.sites = sites_of(model)
        if not self.sites:
            raise InvalidArgumentError(
                "no router of this model is patched: call patch(model) first"
            )
        if any(site.tape is not None for site in self.sites):
            raise InvalidArgumentError("this model is already recording or replaying")
        for site in self.sites:
            site.refuse_a_random_rule()
        self.backward_pass = backward_pass()
        by_module = {site.module: site for site in self.sites}
        self._blocks: set[nn.Module] = set()
        self._by_owner: dict[nn.Module, list[Site]] = defaultdict(list)
        for place in find(model, by_module.__contains__):
            self._blocks.update(place.around)
            self._by_owner[place.owner or model].append(by_module[place.module])
        self._batch_shape = (1, 0)
        self._calls: Counter[Site] = Counter()
        self._ledger = Ledger(is_patched)

    def attach(self, undo: ExitStack) -> None:
        # A compiled graph would not notice the hooks.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.callback(self._ledger.close)
        for block in self._blocks:
            undo.enter_context(block.register_forward_pre_hook(self._see, with_kwargs=True))
            undo.enter_context(block.register_forward_hook(self._ledger.join_graph))
        for owner, own in self._by_owner.items():
            undo.enter_context(owner.register_forward_pre_hook(partial(self._new_pass, own)))
        for site in self.sites:
            site.tape = self
            undo.callback(setattr, site, "tape", None)
            undo.enter_context(site.module.register_forward_pre_hook(self._ledger.enter_router))

    def pick(self, site: Site, logits: Tensor, tensors: dict[str, Any]) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _see(self, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if isinstance(hidden, Tensor) and hidden.ndim >= 3:
            self._batch_shape = hidden.shape[0], hidden.shape[1]

    def _new_pass(self, sites: list[Site], *_call: object) -> None:
        for site in sites:
            self._calls[site] = 0

    def _next_call(self, site: Site, rows: int) -> tuple[str, int, int]:
        """The call's name in Routes.ids, its batch size and its positions."""
        track = track_name(site.name, self._calls[site])
        self._calls[site] += 1
        batch, positions = self._batch_shape
        return (track, batch, positions) if batch * positions == rows else (track, 1, rows)


class _Recorder(_Tape):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.parts: dict[str, list[Tensor]] = {}

    def pick(self, site: Site, logits: Tensor, tensors: dict[str, Any]) -> tuple[Tensor, Tensor]:
        weights, ids = site.route(logits, tensors)
        track, batch, positions = self._next_call(site, len(ids))
        parts = self.parts.setdefault(track, [])
        if parts and parts[0].shape[0] != batch:
            raise InvalidArgumentError(
                f"{track} got a batch of {batch} after one of {parts[0].shape[0]}: "
                "record each batch in a block of its own"
            )
        with unseen_by_checkpoints():
            picked = ids[:, : site.top_k].int()
            parts.append(picked.reshape(batch, positions, -1))
        self._ledger.note(site.module, picked)
        return weights, ids


class _Player(_Tape):
    def __init__(self, model: nn.Module, routes: Routes) -> None:
        super().__init__(model)
        if not isinstance(routes, Routes):
            raise TypeError(
                f"routes is of type {type(routes).__name__}, wanted Routes, "
                "which Routes.from_engine makes of an engine's arrays"
            )
        self.drift = Drift()
        self._ids = fitted(routes.ids, self.sites)
        self._played: Counter[str] = Counter()

    def pick(self, site: Site, logits: Tensor, tensors: dict[str, Any]) -> tuple[Tensor, Tensor]:
        with unseen_by_checkpoints(), torch.no_grad():
            ids = self._ids_to_force(site, logits, tensors)
        self._ledger.note(site.module, ids)
        return site.route(logits, tensors, ids)

    def _ids_to_force(self, site: Site, logits: Tensor, tensors: dict[str, Any]) -> Tensor:
        track, batch, positions = self._next_call(site, len(logits))
        given = self._next_ids(track, batch, positions).flatten(0, 1).to(logits.device)
        own = site.route(logits, tensors)[1][:, : site.top_k].int()
        forced = given[:, 0] != NO_ROUTE
        ids = torch.where(forced[:, None], given, own).contiguous()
        # The engines list a row's experts in no fixed order.
        self.drift._add(track, forced, (ids.sort().values != own.sort().values).any(1))
        return ids

    def _next_ids(self, track: str, batch: int, positions: int) -> Tensor:
        if track not in self._ids:
            raise InvalidArgumentError(f"the routes hold nothing for {track}")
        ids, start = self._ids[track], self._played[track]
        end, held = start + positions, ids.shape[1]
        if batch != len(ids):
            raise InvalidArgumentError(
                f"{track} got a batch of {batch}, and the routes hold one of {len(ids)}; "
                "routes[a:b] is a micro-batch"
            )
        if end == held + 1 and _holds_a_route(ids[:, -1:]):
            # generate does not route the last token that it returns.
            ids = nn.functional.pad(ids, (0, 0, 0, 1), value=NO_ROUTE)
        elif end > held:
            raise InvalidArgumentError(f"{track} needs {end} positions, and the routes hold {held}")
        self._played[track] = end
        return ids[:, start:end]

    def check_finished(self) -> None:
        for track, ids in self._ids.items():
            if _holds_a_route(ids[:, self._played[track] :]):
                raise InvalidArgumentError(
                    f"{track} replayed {self._played[track]} of {ids.shape[1]} recorded positions; "
                    "routes[:, :n] is the first n"
                )


def _holds_a_route(ids: Tensor) -> bool:
    return bool((ids != NO_ROUTE).any())
