"""The routers of a model's language model, and how often each runs in a pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from moe_router import InvalidArgumentError
from moe_router.transformers._ids import track_name
from moe_router.transformers._places import Place, find, layer_order, outermost_models
from moe_router.transformers._site import Site, sites_of


def text_routers(model: nn.Module, is_router: Callable[[nn.Module], object]) -> list[Place]:
    """No tower's or talker's, nor those of ERNIE-VL's experts for images."""
    text_configs = [each.config.get_text_config() for each in outermost_models(model).values()]
    return [
        place
        for place in find(model, is_router)
        if place.owner and any(place.owner.config is each for each in text_configs)
        if ".vision_moe." not in place.name
    ]


def visits(config: Any, num_layers: int) -> list[int]:
    """The layers in the order in which they run. Inkling2-Loop repeats its middle ones."""
    layers = list(range(num_layers))
    if not hasattr(config, "loop_num_passes"):
        return layers
    start, end = config.loop_layer_index_start, config.loop_layer_index_end
    return [*layers[:start], *layers[start:end] * config.loop_num_passes, *layers[end:]]


def text_tracks(model: nn.Module) -> dict[str, Site]:
    """The names under which `record` keeps a pass over text, sorted by layer."""
    sites = {site.module: site for site in sites_of(model)}
    tracks = {}
    for place in text_routers(model, sites.__contains__):
        layer, site = place.layer or 0, sites[place.module]
        config = place.owner.config  # type: ignore[union-attr]
        for earlier in range(visits(config, layer + 1).count(layer)):
            tracks[track_name(site.name, earlier)] = site
    if not tracks:
        raise InvalidArgumentError("no router of this model is patched: call patch(model) first")
    return {track: tracks[track] for track in sorted(tracks, key=layer_order)}
