"""Finding a model's routers, swapping them, and swapping them back."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from moe_router import InvalidArgumentError, Router, RouterError, _config
from moe_router._layer_log import log_layers
from moe_router.transformers._kinds import KINDS, kind_name
from moe_router.transformers._site import Site, sites_of

_logger = logging.getLogger("moe_router.transformers")

# Only for telling the user what was left.
_LOOKS_LIKE_A_ROUTER = re.compile(r"(?<!Dbrx)Router$|Gating$|Mo[eE]Gate$")
_FROM_THE_MODEL = {"config", "device", "layer", "model", "routing"}


@dataclass(frozen=True)
class Patch:
    """What `patch` did. Leaving a `with` block undoes it."""

    taken: tuple[str, ...]
    """The names of the modules that now route through moe-router."""
    left: dict[str, str]
    """The names of the routers that were left alone, each with the reason."""
    _sites: list[Site] = field(repr=False)

    def undo(self) -> None:
        for site in self._sites:
            site.remove()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()


class _Leave(Exception):
    """Says why a router stays as it is."""


def patch(model: nn.Module, **settings: Any) -> Patch:
    """Makes the model's routers pick and weigh their experts through moe-router.

    Each gets its routing settings from the model's config and its device from its weights, so move
    the model first. `settings` are other top-level config keys, such as `backend`. If a backend
    can't serve a router, this raises and changes nothing. A second call replaces the first.
    """
    if stated := sorted(_FROM_THE_MODEL & settings.keys()):
        raise InvalidArgumentError(f"patch takes {', '.join(stated)} from the model")
    _config.load(None, settings)  # a wrong key is an error even if the model has no router
    model = getattr(model, "_orig_mod", model)  # under torch.compile's wrapper
    earlier = sites_of(model)
    unpatch(model)
    try:
        sites, left = _Planner(model, settings).plan()
    except BaseException:
        for site in earlier:
            site.install()
        raise
    for site in sites:
        site.install()
    log_layers(_logger, type(model).__name__, {site.name: site.router for site in sites} | left)
    return Patch(tuple(site.name for site in sites), left, sites)


def unpatch(model: nn.Module) -> None:
    """Gives the model its own routers back. It does nothing to a model that is not patched."""
    for site in sites_of(model):
        site.remove()


def ancestors(model: nn.Module, name: str) -> Iterator[nn.Module]:
    """The modules around the named one, innermost first."""
    while name:
        name = name.rpartition(".")[0]
        yield model.get_submodule(name)


def is_model(module: nn.Module) -> bool:
    """Whether this is a transformers model, or one of the models inside a multimodal one."""
    return hasattr(module, "config_class") and hasattr(module, "config")


class _Planner:
    def __init__(self, model: nn.Module, settings: dict[str, Any]) -> None:
        self._model = model
        self._settings = settings
        self._configs: dict[tuple[int, int | None], dict[str, Any] | RouterError] = {}
        self._routers: dict[str, Router] = {}

    def plan(self) -> tuple[list[Site], dict[str, str]]:
        if not any(map(is_model, self._model.modules())):
            raise TypeError(f"a {type(self._model).__name__} holds no transformers model")
        sites, left = [], {}
        for name, module in self._model.named_modules():
            if kind_name(module) or _LOOKS_LIKE_A_ROUTER.search(type(module).__name__):
                try:
                    sites.append(self._site(name, module))
                except _Leave as reason:
                    left[name] = str(reason)
        if not sites and not left:
            found = self._resolve(next(filter(is_model, self._model.modules())).config, None)
            left[""] = str(found) if isinstance(found, RouterError) else "it has no known router"
        return sites, left

    def _site(self, name: str, module: nn.Module) -> Site:
        around = list(ancestors(self._model, name))
        owner = next(filter(is_model, around), None)
        if owner is None:
            raise _Leave("it is outside any transformers model")
        described = self._describe(owner.config, name)
        known = kind_name(module)
        if known is None:
            raise _Leave(f"moe-router does not know the class {type(module).__qualname__}")
        routing = dict(described["config"]["routing"])
        if (attribute := KINDS[known].block_scale) is not None:
            applied = getattr(around[0], attribute, 1.0)
            routing["routed_scaling_factor"] = _f32(routing["routed_scaling_factor"]) / _f32(
                applied
            )
        site = Site(name, module, known, self._router(routing, _device(module)))
        dtype = next(each.dtype for each in owner.parameters() if each.is_floating_point())
        if objection := site.objection(described["model"]["hidden_size"], dtype):
            raise _Leave(objection)
        return site

    def _describe(self, config: Any, name: str) -> dict[str, Any]:
        found = self._resolve(config, None)
        numbers = [part for part in name.split(".") if part.isdigit()]
        if isinstance(found, RouterError) and numbers:
            found = self._resolve(config, int(numbers[-1]))  # its layers may differ
        if isinstance(found, RouterError):
            raise _Leave(found)
        return found

    def _resolve(self, config: Any, layer: int | None) -> dict[str, Any] | RouterError:
        key = id(config), layer
        if key not in self._configs:
            try:
                text = _config.load({"model": config}, {"layer": layer}).describe()
                self._configs[key] = json.loads(text)
            except RouterError as refusal:
                self._configs[key] = refusal
        return self._configs[key]

    def _router(self, routing: dict[str, Any], device: str) -> Router:
        key = repr((routing, device))
        if key not in self._routers:
            self._routers[key] = Router(routing=routing, device=device, **self._settings)
        return self._routers[key]


def _f32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32, device="cpu").item()


def _device(module: nn.Module) -> str:
    # An offloaded module's weights are on the meta device between its calls.
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    device = next(module.parameters()).device if device is None else torch.device(device)
    if device.type == "meta":
        raise InvalidArgumentError("the model is on the meta device: load its weights, then patch")
    return str(device)
