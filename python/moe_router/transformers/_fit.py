"""Matches routes to a model's routers, and refuses those that don't fit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from moe_router import InvalidArgumentError
from moe_router.transformers._ids import as_tensor, checked, is_track_name, router_name
from moe_router.transformers._places import stack_of, unwrapped
from moe_router.transformers._site import Site


def fitted(routes: Mapping[str, object], sites: list[Site]) -> dict[str, Tensor]:
    """The routes under the sites' own names, as int32 of batch, position, k."""
    by_name = {site.name: site for site in sites}
    tracks: dict[str, Tensor] = {}
    for given, ids in routes.items():
        if not is_track_name(given):
            raise InvalidArgumentError(
                f"the routes name {given!r}, wanted a router's name, with at most a number after #"
            )
        site = _site_for(router_name(given), by_name)
        track = site.name + given.removeprefix(router_name(given))
        if track in tracks:
            raise InvalidArgumentError(f"the routes hold {track} twice, once as {given!r}")
        tracks[track] = _checked_ids(track, ids, site)
    _check_layers_agree(tracks, list(by_name))
    return tracks


def _site_for(name: str, sites: dict[str, Site]) -> Site:
    if name in sites:
        return sites[name]
    # Routes may come from a model with more around it: a head, or wrappers in a file of 0.1.0.
    tail = f".{unwrapped(name)}"
    fitting = [each for each in sites if tail.endswith(f".{unwrapped(each)}")]
    if not fitting:
        first, *_, last = [*sites] * 2
        raise InvalidArgumentError(
            f"the routes name {name!r}, but this model's patched routers are {first!r} to {last!r}"
        )
    return sites[max(fitting, key=len)]


def _checked_ids(track: str, given: object, site: Site) -> Tensor:
    what = f"the routes of {track}"
    ids = as_tensor(given, what)
    if ids.ndim != 3 or ids.shape[2] != site.top_k:
        raise InvalidArgumentError(
            f"{what} have shape {list(ids.shape)}, wanted [batch, positions, {site.top_k}]"
        )
    return checked(ids, site.router.routing["num_experts"], what)


def _check_layers_agree(tracks: dict[str, Tensor], routers: list[str]) -> None:
    """A whole stack may be missing, as a vision tower's is after a prompt without images."""
    if not tracks:
        raise InvalidArgumentError(f"the routes are empty: they hold nothing for {routers[0]}")
    stacks = defaultdict(list)
    for track in tracks:
        stacks[stack_of(router_name(track))].append(track)
    for router in routers:
        if router not in tracks and (others := stacks.get(stack_of(router))):
            raise InvalidArgumentError(
                f"the routes hold nothing for {router}, though they hold {others[0]}"
            )
    for first, *others in stacks.values():
        batch, positions, _ = tracks[first].shape
        for track in others:
            if (found := tracks[track].shape)[:2] != (batch, positions):
                raise InvalidArgumentError(
                    f"the routes of {track} hold a batch of {found[0]} with {found[1]} positions, "
                    f"wanted a batch of {batch} with {positions}, as for {first}"
                )
