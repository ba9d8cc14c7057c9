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
from moe_router.transformers._patch import ancestors, is_model
from moe_router.transformers._routes import Routes
from moe_router.transformers._site import Site, sites_of

# Between a router's name and a count, for a model that runs a layer several times in one pass.
_AGAIN = "#"


@contextmanager
def record(model: nn.Module) -> Iterator[Routes]:
    """Gives Routes that, once the block ends, hold every pick made within it.

    Each forward pass continues the positions of the one before, as the steps of `generate` do.
    """
    routes, recorder = Routes(), _Recorder()
    try:
        with recorder.attached(model):
            yield routes
    finally:
        routes.ids.update({track: torch.cat(parts, 1) for track, parts in recorder.parts.items()})


@contextmanager
def replay(model: nn.Module, routes: Routes) -> Iterator[None]:
    """Within the block the model takes its experts from `routes`, weighed by its own scores.

    The positions may come in any number of forward passes, but all of them must come.
    """
    player = _Player(routes, _patched_sites(model))
    with player.attached(model):
        yield
    player.check_finished()


def _patched_sites(model: nn.Module) -> list[Site]:
    sites = sites_of(model)
    if not sites:
        raise InvalidArgumentError("no router of this model is patched: call patch(model) first")
    return sites


class _Tape:
    """Follows the model's passes, since a router sees only rows and not whose they are."""

    def __init__(self) -> None:
        self._batch_shape = (1, 0)
        self._calls: Counter[Site] = Counter()

    def ids_to_force(self, site: Site, rows: int) -> Tensor | None:
        return None

    def picked(self, site: Site, ids: Tensor) -> None:
        pass

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        sites = _patched_sites(model)
        if any(site.tape is not None for site in sites):
            raise InvalidArgumentError("this model is already recording or replaying")
        names = {module: name for name, module in model.named_modules()}
        blocks: set[nn.Module] = set()
        by_owner = defaultdict(list)
        for site in sites:
            around = list(ancestors(model, names[site.module]))
            blocks.update(around)
            by_owner[next(filter(is_model, around), model)].append(site)
        with ExitStack() as undo:
            # A compiled graph would not notice the hooks.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            for block in blocks:
                undo.enter_context(block.register_forward_pre_hook(self._see, with_kwargs=True))
            for owner, own in by_owner.items():
                undo.enter_context(owner.register_forward_pre_hook(partial(self._new_pass, own)))
            for site in sites:
                site.tape = self
                undo.callback(setattr, site, "tape", None)
            yield

    def _see(self, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if isinstance(hidden, Tensor) and hidden.ndim >= 3:
            self._batch_shape = hidden.shape[0], hidden.shape[1]

    def _new_pass(self, sites: list[Site], *_call: object) -> None:
        for site in sites:
            self._calls[site] = 0

    def _next_call(self, site: Site, rows: int) -> tuple[str, int, int]:
        """The call's name in Routes.ids, its batch size and its positions."""
        earlier = self._calls[site]
        self._calls[site] += 1
        track = f"{site.name}{_AGAIN}{earlier}" if earlier else site.name
        batch, positions = self._batch_shape
        return (track, batch, positions) if batch * positions == rows else (track, 1, rows)


class _Recorder(_Tape):
    def __init__(self) -> None:
        super().__init__()
        self.parts: dict[str, list[Tensor]] = {}

    def picked(self, site: Site, ids: Tensor) -> None:
        if ids.shape[0] == 0:
            return
        track, batch, positions = self._next_call(site, ids.shape[0])
        parts = self.parts.setdefault(track, [])
        if parts and parts[0].shape[0] != batch:
            raise InvalidArgumentError(
                f"{track} got a batch of {batch} after one of {parts[0].shape[0]}: "
                "record each batch in a block of its own"
            )
        parts.append(ids.to(torch.int32).view(batch, positions, -1))


class _Player(_Tape):
    def __init__(self, routes: Routes, sites: list[Site]) -> None:
        super().__init__()
        by_name = {site.name: site for site in sites}
        for track, ids in routes.ids.items():
            site = by_name.get(track.partition(_AGAIN)[0])
            if site is None:
                raise InvalidArgumentError(
                    f"the routes name {track!r}, but this model's routers are named like "
                    f"{sites[0].name!r}"
                )
            _check_ids(track, ids, site.router.routing)
        self._ids = dict(routes.ids)
        self._played: Counter[str] = Counter()

    def ids_to_force(self, site: Site, rows: int) -> Tensor | None:
        if rows == 0:
            return None
        track, batch, positions = self._next_call(site, rows)
        if track not in self._ids:
            raise InvalidArgumentError(f"the routes hold nothing for {track}")
        ids, start = self._ids[track], self._played[track]
        if batch != ids.shape[0]:
            raise InvalidArgumentError(
                f"{track} got a batch of {batch}, and the routes hold one of {ids.shape[0]}"
            )
        if start + positions > ids.shape[1]:
            raise InvalidArgumentError(
                f"{track} needs {start + positions} positions, and the routes hold {ids.shape[1]} "
                "(generate does not route the last token that it returns)"
            )
        self._played[track] += positions
        return ids[:, start : start + positions].reshape(rows, -1).contiguous()

    def check_finished(self) -> None:
        for track, ids in self._ids.items():
            if self._played[track] != ids.shape[1]:
                raise InvalidArgumentError(
                    f"{track} replayed {self._played[track]} of {ids.shape[1]} recorded positions; "
                    "to replay a part, cut the routes' ids first"
                )


def _check_ids(track: str, ids: Tensor, routing: dict[str, Any]) -> None:
    top_k, experts = routing["top_k"], routing["num_experts"]
    if ids.dtype not in (torch.int32, torch.int64) or ids.ndim != 3 or ids.shape[2] != top_k:
        raise InvalidArgumentError(
            f"the routes of {track} are {ids.dtype} of shape {list(ids.shape)}, "
            f"wanted int32 or int64 of shape [batch, positions, {top_k}]"
        )
    if ((ids < 0) | (ids >= experts)).any():
        raise InvalidArgumentError(f"the routes of {track} hold ids outside 0 to {experts - 1}")
