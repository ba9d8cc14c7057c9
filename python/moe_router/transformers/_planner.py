"""Decides which of a model's routers, gates and experts `patch` takes. It changes nothing."""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch
from torch import nn

from moe_router import InvalidArgumentError, Router, RouterError, UnsupportedError
from moe_router.transformers import _experts, _grouped, _review
from moe_router.transformers._blocks import TakenBlock, is_block
from moe_router.transformers._configs import Configs
from moe_router.transformers._kinds import KINDS, kind_name
from moe_router.transformers._packed import PackedExperts, TakenPacked
from moe_router.transformers._places import Place, find
from moe_router.transformers._site import Site
from moe_router.transformers._stock import is_flattened

# By module name: the router that serves it, or the reason why it was left.
Outcomes = dict[str, Router | str]
StandIn = Site | _experts.TakenExperts | TakenBlock | TakenPacked
_Uses = tuple[str, ...]

# Only for telling the user what was left.
_LOOKS_LIKE_A_ROUTER = re.compile(r"(?<!Dbrx)Router$|Gating$|Mo[eE]Gate$")
_GATE_USES = ("gate_logits", "gate_in_place")


class _Leave(Exception):
    """Says why a module stays as it is."""


class Planner:
    def __init__(self, settings: dict[str, Any], experts: bool | None) -> None:
        self.routers: Outcomes = {}
        self.gates: Outcomes = {}
        self.experts: Outcomes = {}
        self.stand_ins: list[StandIn] = []
        self._settings = settings
        self._wants_experts = experts
        self._configs = Configs()
        self._opened: dict[str, Router | UnsupportedError] = {}

    def plan(self, model: nn.Module, config: Any) -> None:
        for place in find(model, _may_be_a_router):
            try:
                self._take_router(place)
            except _Leave as reason:
                self.routers[place.name] = str(reason)
        if not self.routers:
            try:
                self._describe(config, None)
                self.routers[""] = "it has no known router"
            except _Leave as reason:
                self.routers[""] = str(reason)
        for place in find(model, lambda module: _experts.is_experts(module) or is_block(module)):
            try:
                self._take_experts(place)
            except _Leave as reason:
                self.experts[place.name] = str(reason)

    def _take_router(self, place: Place) -> None:
        if place.owner is None:
            raise _Leave("it is outside any transformers model")
        described = self._describe(place.owner.config, place.layer)
        known = kind_name(place.module)
        if known is None:
            raise _Leave(f"moe-router does not know the class {type(place.module).__qualname__}")
        kind, weights = KINDS[known], list(place.module.parameters())
        if any(each.dtype is torch.float64 for each in weights):
            raise _Leave("its weights are f64, and moe-router scores in f32")
        routing = described["config"]["routing"] | kind.routing
        if kind.block_scale is not None:
            applied = _f32(getattr(place.around[0], kind.block_scale, 1.0))
            routing["routed_scaling_factor"] = _f32(routing["routed_scaling_factor"]) / applied
        wants_gate = bool(self._settings.get("exact_gate"))
        optional = [("forced_ids",), *[_GATE_USES] * wants_gate, ("i64_ids",)]
        router = self._router(Router, routing, _device(place.module), kind.uses, optional)
        site = Site(place.name, place.module, known, router)
        if any(map(is_flattened, weights)):  # its first call, which has their shapes, reviews it
            site.objection = _review.foreign_code(site)
        else:
            site.review(described["model"]["hidden_size"])
        if objection := site.objection or _review.skipped_hooks(site):
            raise _Leave(objection)
        if wants_gate:
            objection = _review.gate_objection(site)
            if not (router.config.get("exact_gate") and router.serves(*_GATE_USES)):
                objection = "its router does not compute exact logits from a weight in place"
            site.exact_gate = objection is None
            self.gates[place.name] = objection or router
        self.stand_ins.append(site)
        self.routers[place.name] = router

    def _take_experts(self, place: Place) -> None:
        module = place.module
        # The family's module inside PackedExperts has no weights, and Llama 4's block calls it.
        children = module.children()
        if not list(module.parameters()) or any(isinstance(x, PackedExperts) for x in children):
            return
        device = _device(module)
        if self._wants_experts is False or not (self._wants_experts or device == "cpu"):
            return
        taken: StandIn
        if isinstance(module, PackedExperts):
            router = self._experts_router(device, ("experts",))
            taken = TakenPacked(module, router)
        elif is_block(module):
            if device != "cpu":
                raise _Leave("moe-router runs this class's experts only on a CPU")
            router = self._experts_router(device, ("experts",))
            taken = TakenBlock(module, router)
            if objection := taken.objection() or taken.try_a_token():
                raise _Leave(objection)
        else:
            if objection := _experts.objection(module):
                raise _Leave(objection)
            router = self._experts_router(device, ())
            if objection := _experts.try_experts(module, router):
                raise _Leave(objection)
            taken = _experts.TakenExperts.plan(module, router)
        self.stand_ins.append(taken)
        self.experts[place.name] = router

    def _experts_router(self, device: str, needed: _Uses) -> Router:
        optional: list[_Uses] = [("experts",)] if device == "cpu" and not needed else []
        optional.append(_grouped.OPERATIONS)
        router = self._router(
            _experts.ExpertsRouter, _experts.ANY_ROUTING, device, needed, optional
        )
        if not any(router.serves(*part) for part in (needed, *optional) if part):
            raise _Leave("its backend serves neither experts nor plan, permute and combine")
        return router

    def _describe(self, config: Any, layer: int | None) -> dict[str, Any]:
        try:
            return self._configs.describe(config, layer)
        except RouterError as refusal:
            raise _Leave(refusal) from None

    def _router(
        self,
        make: type[Router],
        routing: dict[str, Any],
        device: str,
        needed: _Uses,
        optional: list[_Uses],
    ) -> Router:
        """Asks only for what the model uses, and then without each part that a backend may lack."""
        for asked in itertools.product(*[(part, ()) for part in optional]):
            uses = [*needed, *itertools.chain(*asked)]
            opened = self._open(make, routing, device, uses, _GATE_USES in asked)
            if isinstance(opened, Router):
                if not opened.serves(*needed):
                    raise _Leave(f"`uses` leaves out one of {', '.join(needed)}")
                return opened
        # A backend that lacks only this module's rule or operations serves the other modules.
        least = self._open(Router, _experts.ANY_ROUTING, device, [], False)
        raise _Leave(opened) if isinstance(least, Router) else least

    def _open(
        self, make: type[Router], routing: dict[str, Any], device: str, uses: list[str], exact: bool
    ) -> Router | UnsupportedError:
        key = repr((make, routing, device, uses))
        if key not in self._opened:
            settings = {"uses": uses, **self._settings, "exact_gate": exact}
            try:
                self._opened[key] = make(routing=routing, device=device, **settings)
            except UnsupportedError as refusal:
                self._opened[key] = refusal
        return self._opened[key]


def _may_be_a_router(module: nn.Module) -> bool:
    return bool(kind_name(module) or _LOOKS_LIKE_A_ROUTER.search(type(module).__name__))


def _f32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32, device="cpu").item()


def _device(module: nn.Module) -> str:
    # An offloaded module's weights are on the meta device between its calls.
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    device = next(module.parameters()).device if device is None else torch.device(device)
    if device.type == "meta":
        raise InvalidArgumentError("the model is on the meta device: load its weights, then patch")
    return str(device)
