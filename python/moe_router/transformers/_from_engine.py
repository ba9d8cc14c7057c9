"""Lays the routes that SGLang and vLLM return over a trainer's batch."""

from __future__ import annotations

import base64
import io
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router.transformers._configs import Configs
from moe_router.transformers._ids import (
    NO_ROUTE,
    NO_TOKEN,
    as_mask,
    as_tensor,
    checked,
    router_name,
    track_name,
)
from moe_router.transformers._kinds import kind_name
from moe_router.transformers._places import Place, stack_of
from moe_router.transformers._tracks import text_routers, visits

_logger = logging.getLogger("moe_router.transformers")


class _Layers(NamedTuple):
    """What the middle axis of an engine's array holds."""

    tracks: list[str | None]  # None for a dense layer
    hashed: set[str]
    top_k: int
    num_experts: int


def laid_out(
    model: nn.Module, arrays: Iterable[Any], attention_mask: Any, token_ids: Any, packed: bool
) -> tuple[dict[str, Tensor], Tensor | None, Tensor, dict[str, int]]:
    """The fields of Routes."""
    layers = _layers(model)
    if isinstance(arrays, str):
        raise TypeError("arrays is one string, wanted a list with an entry for each sequence")
    if not (arrays := list(arrays)):
        raise InvalidArgumentError("arrays is empty, wanted one array for each sequence")
    mask = None if attention_mask is None else _mask(attention_mask, len(arrays))
    tokens = None
    if token_ids is not None:
        tokens, mask = _tokens(token_ids, mask, len(arrays))
    lengths = [None] * len(arrays) if mask is None else mask.sum(1).tolist()
    sequences = [
        _sequence(array, f"arrays[{i}]", length, layers)
        for i, (array, length) in enumerate(zip(arrays, lengths, strict=True))
    ]
    counts = [len(rows) for rows in sequences]
    mask = _padded_on_the_right([count + 1 for count in counts]) if mask is None else mask
    has_row = mask & (mask.cumsum(1) <= torch.tensor(counts, device="cpu")[:, None])
    if packed:
        tokens = None if tokens is None else tokens[mask][None]
        has_row, mask = has_row[mask][None], mask[mask][None]
    ids = {}
    for track, rows in _captured(torch.cat(sequences), layers).items():
        ids[track] = rows.new_full((*mask.shape, layers.top_k), NO_ROUTE)
        ids[track][has_row] = rows
    return ids, tokens, mask, dict.fromkeys(map(router_name, ids), layers.num_experts)


def _captured(rows: Tensor, layers: _Layers) -> dict[str, Tensor]:
    """By track. The engines start from zeros, and leave them where they capture nothing."""
    columns = {track: column for column, track in enumerate(layers.tracks) if track}
    rows = rows[:, list(columns.values())]
    if layers.top_k == 1 and min(rows.shape[:2]) > 1:
        # A lone 0 is a pick, but not in all of a token's layers or all of a layer's tokens.
        named = rows > 0
        rows = rows.where(named.any(0, keepdim=True) & named.any(1, keepdim=True), NO_ROUTE)
    by_track = dict(zip(columns, rows.unbind(1), strict=True))
    empty = [track for track, ids in by_track.items() if len(ids) and (ids == NO_ROUTE).all()]
    if len(empty) == len(by_track):
        raise InvalidArgumentError(
            "the arrays hold only rows of 0 or -1: the engine captured no routes, as when its "
            "expert kernel does its own routing"
        )
    # SGLang reports no hash layer, and the model has the same table.
    if empty := [track for track in empty if track not in layers.hashed]:
        _logger.warning("the engine captured nothing for %s: the model routes there", empty)
    return by_track


def _layers(model: nn.Module) -> _Layers:
    routers, configs = _text_routers(model), Configs()
    config = routers[0].owner.config  # type: ignore[union-attr]
    described = [configs.describe(config, place.layer) for place in routers]
    sizes = {
        (each["config"]["routing"]["top_k"], each["config"]["routing"]["num_experts"])
        for each in described
    }
    if len(sizes) > 1:
        raise UnsupportedError(
            f"an engine's array has one k and one set of experts, and this model's layers have "
            f"{sorted(sizes)}"
        )
    facts = described[0]["model"]
    names = {place.layer: place.name for place in routers}
    order = visits(config, facts["num_layers"])
    tracks = [
        track_name(names[layer], order[:column].count(layer)) if layer in names else None
        for column, layer in enumerate(order)
    ]
    return _Layers(tracks, {names[layer] for layer in facts["hash_layers"]}, *sizes.pop())


def _text_routers(model: nn.Module) -> list[Place]:
    """The engines report the language model's layers only."""
    routers = text_routers(model, kind_name)
    if len(stacks := dict.fromkeys(stack_of(place.name) for place in routers)) != 1:
        raise UnsupportedError(
            "an engine's array has one router for each layer of the language model, and this "
            f"{type(model).__name__} has {', '.join(stacks) or 'none that moe-router knows'}"
        )
    return routers


def _sequence(array: Any, where: str, length: int | None, layers: _Layers) -> Tensor:
    what, row = f"the routes in {where}", (len(layers.tracks), layers.top_k)
    if isinstance(array, str):
        array = _decoded(array, what, length, layers)
    ids = as_tensor(array, what).cpu()
    if ids.shape[1:] != row:
        raise InvalidArgumentError(
            f"{where} has shape {list(ids.shape)}, wanted [tokens, {row[0]}, {row[1]}]: "
            "a row for each layer, dense ones included, with its k experts"
        )
    if length is not None and len(ids) not in (length, length - 1):
        raise InvalidArgumentError(
            f"{where} has {len(ids)} rows, wanted {length - 1} or {length} for the {length} "
            "tokens of its sequence. If the engine left out leading rows, put rows of -1 in "
            "their place"
        )
    ids = ids.clone()
    for column, track in enumerate(layers.tracks):
        if track is None:
            ids[:, column] = 0  # a dense layer's entries mean nothing
    return checked(ids, layers.num_experts, what)


def _decoded(text: str, what: str, length: int | None, layers: _Layers) -> Any:
    """vLLM's server sends base64 of a .npy file, and SGLang base64 of the bare ids."""
    row = len(layers.tracks), layers.top_k
    wanted = f"{what} are no base64 of a .npy file or of int32 [tokens, {row[0]}, {row[1]}]"
    try:
        data = base64.b64decode(text, validate=True)
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            return np.load(io.BytesIO(data))
    except (EOFError, ValueError) as error:
        raise InvalidArgumentError(f"{wanted}: {str(error)!r}") from error
    routed = [track is not None for track in layers.tracks]
    # Small ids of a wider type are valid ids of a narrower one too, so the widest reading wins.
    for dtype in map(np.dtype, ("<i4", "<u2", "u1")):
        count, rest = divmod(len(data), dtype.itemsize * row[0] * row[1])
        if rest:
            continue
        ids = np.frombuffer(data, dtype).reshape(count, *row)
        is_valid = ((ids[:, routed] >= NO_ROUTE) & (ids[:, routed] < layers.num_experts)).all()
        fits = length is not None and count in (length, length - 1)
        if (fits or is_valid) if dtype.itemsize == 4 else (fits and is_valid):
            return ids
        if is_valid:
            break
    raise InvalidArgumentError(
        f"{wanted} with ids below {layers.num_experts}. uint8 and uint16 are read too, if they "
        "have the length that attention_mask or token_ids give the sequence"
    )


def _mask(attention_mask: Any, batch: int) -> Tensor:
    mask = as_mask(attention_mask)
    if mask.ndim != 2 or len(mask) != batch:
        raise InvalidArgumentError(
            f"attention_mask has shape {list(mask.shape)}, wanted [{batch}, positions]: "
            "a row for each array"
        )
    return mask


def _tokens(token_ids: Any, mask: Tensor | None, batch: int) -> tuple[Tensor, Tensor]:
    """The padded batch and its mask."""
    sequences = [
        as_tensor(each, f"the ids in token_ids[{i}]").cpu().long()
        for i, each in enumerate(token_ids)
    ]
    if len(sequences) != batch or any(each.ndim != 1 for each in sequences):
        raise InvalidArgumentError(
            f"token_ids holds {len(sequences)} entries, wanted {batch} sequences of ids: "
            "one for each array"
        )
    if mask is None:
        mask = _padded_on_the_right([len(each) for each in sequences])
    tokens = torch.full(mask.shape, NO_TOKEN, device="cpu")
    for i, (ids, is_real) in enumerate(zip(sequences, mask, strict=True)):
        if len(ids) not in (is_real.sum(), len(is_real)):
            raise InvalidArgumentError(
                f"token_ids[{i}] has {len(ids)} tokens, wanted the {int(is_real.sum())} that "
                f"attention_mask leaves, or all {len(is_real)} with the padding"
            )
        tokens[i, is_real] = ids[is_real] if len(ids) == len(is_real) else ids
    return tokens, mask


def _padded_on_the_right(lengths: list[int]) -> Tensor:
    return torch.arange(max(lengths), device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
