"""Recording the experts that a patched model picks, and making it pick them again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moe_router import InvalidArgumentError
from moe_router.transformers._aux_loss import AuxLoss
from moe_router.transformers._fit import fitted
from moe_router.transformers._ids import NO_ROUTE, NO_TOKEN, router_name
from moe_router.transformers._passes import Pass
from moe_router.transformers._routes import Routes
from moe_router.transformers._same_tokens import TokenCheck
from moe_router.transformers._tape import Call, Tape


class Drift:
    """How far the model's own routing is from the replayed routes, over the passes so far."""

    def __init__(self) -> None:
        # Left on the device until someone reads them, so that a layer does not wait for it.
        self._counts: dict[str, Tensor] = {}

    @property
    def forced(self) -> dict[str, int]:
        """By router: the tokens that took their experts from the routes. Padding is not counted."""
        return {track: int(counts[0]) for track, counts in self._counts.items()}

    @property
    def differing(self) -> dict[str, int]:
        """By router: those of them for which it would have picked another set of experts."""
        return {track: int(counts[1]) for track, counts in self._counts.items()}

    @property
    def rate(self) -> float:
        """The share of all forced tokens that differ."""
        return sum(self.differing.values()) / max(1, sum(self.forced.values()))

    def __repr__(self) -> str:
        differing, forced = sum(self.differing.values()), sum(self.forced.values())
        return f"<Drift: the model would route {differing} of {forced} forced tokens otherwise>"

    def _add(self, track: str, forced: Tensor, differing: Tensor) -> None:
        counts = torch.stack([forced, forced & differing]).sum(1)
        self._counts[track] = self._counts.get(track, 0) + counts


@contextmanager
def record(model: nn.Module) -> Iterator[Routes]:
    """Gives Routes that, once the block ends, hold every pick made within it, and the tokens.

    Each forward pass continues the positions of the one before, as the steps of `generate` do.
    """
    routes, recorder = Routes(), _Recorder(model)
    try:
        with recorder.running():
            yield routes
    finally:
        recorder.fill(routes)


@contextmanager
def replay(model: nn.Module, routes: Routes) -> Iterator[Drift]:
    """Within the block the model takes its experts from `routes`, weighed by its own scores.

    A pass on other tokens than the routes' is refused. The positions may come in any number of
    passes, but all of them must come. The model itself routes rows of -1, and the last token that
    `generate` returned. `backward` may run within the block or after it.
    """
    player = _Player(model, routes)
    with player.running():
        yield player.drift
    player.check_finished()


class _Recorder(Tape):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._ids: dict[str, list[Tensor]] = {}
        self._token_ids: list[Tensor] = []
        self._masks: list[Tensor] = []

    def begin_text(self, step: Pass) -> None:
        assert step.shape is not None
        _check_same_batch("the model", step.shape[0], self._masks)
        unknown = torch.full(step.shape, NO_TOKEN, device="cpu")
        token_ids = unknown if step.token_ids is None else step.token_ids
        self._token_ids.append(token_ids.to(torch.int64, copy=True))
        self._masks.append(unknown.bool() if step.mask is None else step.mask)

    def note(self, call: Call, ids: Tensor) -> None:
        parts = self._ids.setdefault(call.track, [])
        _check_same_batch(call.track, call.batch, parts)
        if call.mask is not None:
            ids = ids.where(call.mask.to(ids.device)[:, None], NO_ROUTE)
        parts.append(ids.reshape(call.batch, call.positions, -1))

    def fill(self, routes: Routes) -> None:
        routes.ids.update({track: torch.cat(parts, 1) for track, parts in self._ids.items()})
        routes.num_experts = {name: self.num_experts[name] for name in map(router_name, self._ids)}
        if self._masks:
            routes.token_ids = torch.cat([part.cpu() for part in self._token_ids], 1)
            routes.attention_mask = torch.cat([part.cpu() for part in self._masks], 1)


def _check_same_batch(who: str, batch: int, earlier: list[Tensor]) -> None:
    if earlier and len(earlier[0]) != batch:
        raise InvalidArgumentError(
            f"{who} got a batch of {batch} after one of {len(earlier[0])}: "
            "record each batch in a block of its own"
        )


class _Player(Tape):
    def __init__(self, model: nn.Module, routes: Routes) -> None:
        super().__init__(model)
        if not isinstance(routes, Routes):
            raise TypeError(
                f"routes is of type {type(routes).__name__}, wanted Routes, "
                "which Routes.from_engine makes of an engine's arrays"
            )
        self.drift = Drift()
        self.aux_loss = AuxLoss(self.models)
        self._ids = fitted(routes.ids, self.sites)
        self._tokens = TokenCheck(*routes._tokens(), list(routes._ids().values()))
        self._played: Counter[str] = Counter()

    def begin_text(self, step: Pass) -> None:
        self._tokens.check(step)

    def ids_to_force(self, call: Call, logits: Tensor, tensors: dict[str, Any]) -> Tensor:
        given = self._next_ids(call).flatten(0, 1).to(logits.device)
        own = call.site.route(logits, tensors)[1][:, : call.site.top_k].int()
        forced = given[:, 0] != NO_ROUTE
        ids = torch.where(forced[:, None], given, own).contiguous()
        # The engines list a token's experts in no fixed order.
        differing = (ids.sort().values != own.sort().values).any(1)
        counted = forced if call.mask is None else forced & call.mask.to(forced.device)
        self.drift._add(call.track, counted, differing)
        return ids

    def _next_ids(self, call: Call) -> Tensor:
        track = call.track
        if track not in self._ids:
            raise InvalidArgumentError(f"the routes hold nothing for {track}")
        ids, start = self._ids[track], self._played[track]
        end, held = start + call.positions, ids.shape[1]
        if call.batch != len(ids):
            raise InvalidArgumentError(
                f"{track} got a batch of {call.batch}, and the routes hold one of {len(ids)}; "
                "routes[a:b] is a micro-batch"
            )
        if end > held:
            # generate does not route the last token that it returns. Padding may follow that.
            has_last_token = _holds_a_route(ids[:, -1:]) or self._tokens.ends_in_padding
            first_extra = held + has_last_token
            if end > first_extra and not _is_padding_from(call, first_extra - start):
                raise InvalidArgumentError(
                    f"{track} needs {end} positions, and the routes hold {held}"
                )
            ids = nn.functional.pad(ids, (0, 0, 0, end - held), value=NO_ROUTE)
        self._played[track] = end
        return ids[:, start:end]

    def check_finished(self) -> None:
        for track, ids in self._ids.items():
            if _holds_a_route(ids[:, self._played[track] :]):
                raise InvalidArgumentError(
                    f"{track} replayed {self._played[track]} of {ids.shape[1]} recorded positions; "
                    "routes[:, :n] is the first n"
                )


def _is_padding_from(call: Call, position: int) -> bool:
    if call.mask is None:
        return False
    return not call.mask.view(call.batch, call.positions)[:, max(position, 0) :].any()


def _holds_a_route(ids: Tensor) -> bool:
    return bool((ids != NO_ROUTE).any())
