"""Lays the routes that SGLang and vLLM return over a trainer's batch."""

from __future__ import annotations

import base64
import io
import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router.transformers._configs import Configs
from moe_router.transformers._ids import NO_ROUTE, as_tensor, checked, track_name
from moe_router.transformers._kinds import kind_name
from moe_router.transformers._places import Place, find, outermost_models, stack_of

_logger = logging.getLogger("moe_router.transformers")


class _Layers(NamedTuple):
    """What the middle axis of an engine's array holds."""

    tracks: list[str | None]  # None for a dense layer
    hashed: set[str]
    top_k: int
    num_experts: int


def ids_by_router(
    model: nn.Module, arrays: Iterable[Any], attention_mask: Any, packed: bool
) -> dict[str, Tensor]:
    layers = _layers(model)
    if isinstance(arrays, str):
        raise TypeError("arrays is one string, wanted a list with an entry for each sequence")
    sequences = [_sequence(array, f"arrays[{i}]", layers) for i, array in enumerate(arrays)]
    if not sequences:
        raise InvalidArgumentError("arrays is empty, wanted one array for each sequence")
    shape, places = _lay_out([len(rows) for rows in sequences], attention_mask, packed)
    rows = torch.cat(sequences)
    routes = {}
    for column, track in enumerate(layers.tracks):
        if track is None:
            continue
        ids = routes[track] = rows.new_full((*shape, layers.top_k), NO_ROUTE)
        # The engines start from zeros, and a layer that does not report leaves them.
        if layers.top_k > 1 and len(rows) and not rows[:, column].any():
            if track in layers.hashed:
                continue  # SGLang's hash layers; the model has the same table
            _logger.warning("the engine's routes of %s are all 0: it did not capture them", track)
        ids.flatten(0, 1)[places] = rows[:, column]
    return routes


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
    visits = _visits(config, facts["num_layers"])
    tracks = [
        track_name(names[layer], visits[:column].count(layer)) if layer in names else None
        for column, layer in enumerate(visits)
    ]
    return _Layers(tracks, {names[layer] for layer in facts["hash_layers"]}, *sizes.pop())


def _text_routers(model: nn.Module) -> list[Place]:
    """The engines report the language model's layers, and no tower's or talker's."""
    text_configs = [each.config.get_text_config() for each in outermost_models(model).values()]
    stacks = defaultdict(list)
    for place in find(model, kind_name):
        in_text = place.owner and any(place.owner.config is each for each in text_configs)
        if in_text and ".vision_moe." not in place.name:  # ERNIE-VL's experts for images
            stacks[stack_of(place.name)].append(place)
    if len(stacks) != 1:
        raise UnsupportedError(
            "an engine's array has one router for each layer of the language model, and this "
            f"{type(model).__name__} has {', '.join(stacks) or 'none that moe-router knows'}"
        )
    return stacks.popitem()[1]


def _visits(config: Any, num_layers: int) -> list[int]:
    """The layers in the order in which they run. Inkling2-Loop repeats its middle ones."""
    layers = list(range(num_layers))
    if not hasattr(config, "loop_num_passes"):
        return layers
    start, end = config.loop_layer_index_start, config.loop_layer_index_end
    return [*layers[:start], *layers[start:end] * config.loop_num_passes, *layers[end:]]


def _sequence(array: Any, where: str, layers: _Layers) -> Tensor:
    what, row = f"the routes in {where}", (len(layers.tracks), layers.top_k)
    ids = as_tensor(_decoded(array, what, row) if isinstance(array, str) else array, what).cpu()
    if ids.shape[1:] != row:
        raise InvalidArgumentError(
            f"{where} has shape {list(ids.shape)}, wanted [tokens, {row[0]}, {row[1]}]: "
            "a row for each layer, dense ones included, with its k experts"
        )
    ids = ids.clone()
    for column, track in enumerate(layers.tracks):
        if track is None:
            ids[:, column] = 0  # a dense layer's entries mean nothing
    return checked(ids, layers.num_experts, what)


def _decoded(text: str, what: str, row: tuple[int, int]) -> Any:
    """SGLang sends base64 of bare int32, and vLLM's server base64 of a .npy file."""
    try:
        data = base64.b64decode(text, validate=True)
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            return np.load(io.BytesIO(data))
        return np.frombuffer(data, "<i4").reshape(-1, *row)
    except (EOFError, ValueError) as error:
        raise InvalidArgumentError(
            f"{what} are no base64 of a .npy file or of int32 [tokens, {row[0]}, {row[1]}]: {error}"
        ) from error


def _lay_out(counts: list[int], attention_mask: Any, packed: bool) -> tuple[torch.Size, Tensor]:
    """The batch's shape, and the flat position in it of each of the arrays' rows."""
    rows = torch.tensor(counts, device="cpu")[:, None]
    if attention_mask is None:
        mask = torch.arange(max(counts) + 1, device="cpu") <= rows
    else:
        mask = _mask(attention_mask, counts)
    has_row = mask & (mask.cumsum(1) <= rows)
    if packed:
        has_row = has_row[mask][None]
    return has_row.shape, has_row.flatten().nonzero()[:, 0]


def _mask(attention_mask: Any, counts: list[int]) -> Tensor:
    mask = torch.as_tensor(attention_mask, device="cpu")
    if mask.ndim != 2 or len(mask) != len(counts):
        raise InvalidArgumentError(
            f"attention_mask has shape {list(mask.shape)}, wanted [{len(counts)}, positions]: "
            "a row for each array"
        )
    if (other := mask[(mask != 0) & (mask != 1)]).numel():
        raise InvalidArgumentError(f"attention_mask holds {other[0].item()}, wanted only 0 and 1")
    mask = mask.bool()
    for i, (count, length) in enumerate(zip(counts, mask.sum(1).tolist(), strict=True)):
        if count not in (length, length - 1):
            raise InvalidArgumentError(
                f"arrays[{i}] has {count} rows, wanted {length - 1} or {length} for the {length} "
                "unmasked positions of its sequence. If the engine left out leading rows, put rows "
                "of -1 in their place"
            )
    return mask
