"""Refuses to replay routes on other tokens than their own."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_router import InvalidArgumentError
from moe_router.transformers._ids import NO_ROUTE, NO_TOKEN
from moe_router.transformers._passes import Pass

_SAME_PADDING = "give the routes and the model the same attention_mask"


class TokenCheck:
    """Holds the passes of one replay, in their order, to what the routes know of their tokens."""

    def __init__(self, token_ids: Tensor | None, mask: Tensor | None, ids: list[Tensor]) -> None:
        self._token_ids = token_ids
        self._mask = mask
        self._ids = ids
        self._position = 0
        self._has_hidden_a_token: Tensor | bool = False

    @property
    def ends_in_padding(self) -> bool:
        return self._mask is not None and not self._mask[:, -1:].any()

    def check(self, step: Pass) -> None:
        assert step.shape is not None
        if self._mask is not None:
            self._check_recorded(step, step.shape, self._mask)
        elif step.mask is not None and self._position == 0:
            self._check_gaps(step.mask.cpu())
        self._position += step.shape[1]

    def _check_recorded(self, step: Pass, shape: tuple[int, ...], mask: Tensor) -> None:
        if shape[0] != len(mask):
            raise InvalidArgumentError(
                f"the model got a batch of {shape[0]}, and the routes hold one of {len(mask)}; "
                "routes[a:b] is a micro-batch"
            )
        part = slice(self._position, self._position + shape[1])
        was_real = mask[:, part]
        width = was_real.shape[1]
        real = torch.ones_like(was_real) if step.mask is None else step.mask[:, :width].cpu()
        unknown = torch.ones_like(was_real)
        if self._token_ids is not None and step.token_ids is not None:
            found, wanted = step.token_ids[:, :width].cpu(), self._token_ids[:, part]
            unknown = wanted == NO_TOKEN
            self._refuse_other_tokens(real & ~unknown & (found != wanted), found, wanted)

        # Padding after a sequence's end changes nothing before it, so it may be left unmasked.
        leads = ((mask.cumsum(1) == 0) & mask.any(1, keepdim=True))[:, part]
        unmasked = real & ~was_real & (leads | (unknown & (step.mask is not None)))
        if unmasked.any():
            unmasked &= ~self._after_the_last_route(mask)[:, part]
        if at := _first(unmasked):
            raise InvalidArgumentError(
                f"{self._where(at)} is padding in the routes, but this pass does not mask it: "
                f"{_SAME_PADDING}"
            )
        hidden = ((was_real & ~real).cumsum(1) > 0) | self._has_hidden_a_token
        if at := _first(real & unknown & hidden):
            raise InvalidArgumentError(
                f"{self._where(at)} follows padding in this pass, where the routes have tokens: "
                f"{_SAME_PADDING}"
            )
        self._has_hidden_a_token = hidden.any(1, keepdim=True)

    def _refuse_other_tokens(self, differs: Tensor, found: Tensor, wanted: Tensor) -> None:
        if not (at := _first(differs)):
            return
        if min(found[at], wanted[at]) < NO_TOKEN <= max(found[at], wanted[at]):
            raise InvalidArgumentError(
                "beam search reorders its sequences at each step, so routes pass only from one "
                "beam search to the same again: record a forward pass over the sequences it returns"
            )
        raise InvalidArgumentError(
            f"{self._where(at)} holds token {int(found[at])}, but its route is that of token "
            f"{int(wanted[at])}. Shuffle the routes with their batch, as routes[order], and keep "
            "its padding and special tokens"
        )

    def _after_the_last_route(self, mask: Tensor) -> Tensor:
        """Where generate's last token lies, which it never routes, in routes that were padded."""
        routed = self._routed(*mask.shape)
        if self._token_ids is None or routed is None:
            return torch.zeros_like(mask)
        return pad(_last(mask) & routed & (self._token_ids != NO_TOKEN), (1, -1))

    def _check_gaps(self, mask: Tensor) -> None:
        """Bare ids show their layout where each sequence has an engine's number of routes."""
        if (routed := self._routed(*mask.shape)) is None:
            return
        missing = mask.sum(1) - routed.sum(1)
        if not ((missing == 0) | (missing == 1)).all():
            return
        if at := _first(routed & ~mask):
            raise InvalidArgumentError(
                f"{self._where(at)} is padding in this pass, but has the route of a token that "
                f"lies elsewhere: {_SAME_PADDING}"
            )
        # Routes that lie one pad to the right all fall on tokens, since the last token has none.
        fit_left_padding = not _unexplained(routed, mask.flip(1)).any()
        if fit_left_padding and (at := _first(_unexplained(routed, mask))):
            raise InvalidArgumentError(
                f"{self._where(at)} is a token in this pass, but the routes are padded on the "
                f"other side: {_SAME_PADDING}"
            )

    def _routed(self, batch: int, positions: int) -> Tensor | None:
        """Which positions have a route. Those of generate lack the last position."""
        routed = [
            pad((ids[..., 0].long() != NO_ROUTE).cpu(), (0, positions - ids.shape[1]))
            for ids in self._ids
            if len(ids) == batch and ids.shape[1] in (positions, positions - 1)
        ]
        return torch.stack(routed).any(0) if routed else None

    def _where(self, at: tuple[int, ...]) -> str:
        return f"position {self._position + at[1]} of sequence {at[0]}"


def _unexplained(routed: Tensor, mask: Tensor) -> Tensor:
    """The tokens without a route, other than each sequence's last."""
    return mask & ~routed & ~_last(mask)


def _last(mask: Tensor) -> Tensor:
    return mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))


def _first(found: Tensor) -> tuple[int, ...]:
    return tuple(found.nonzero()[0].tolist()) if found.any() else ()
