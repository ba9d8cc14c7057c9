"""Decides which of a model's routers, gates and experts `patch` takes. It changes nothing."""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch
from torch import nn

from moe_router import InvalidArgumentError, Router, RouterError, UnsupportedError
from moe_router.transformers import _experts
from moe_router.transformers._configs import Configs
from moe_router.transformers._kinds import KINDS, kind_name
from moe_router.transformers._places import Place, find, forward_class, is_library_class, is_plain
from moe_router.transformers._site import Site
from moe_router.transformers._trial import try_experts, try_router

# By module name: the router that serves it, or the reason why it was left.
Outcomes = dict[str, Router | str]

# Only for telling the user what was left.
_LOOKS_LIKE_A_ROUTER = re.compile(r"(?<!Dbrx)Router$|Gating$|Mo[eE]Gate$")
# A backend written for ABI 1.0 lacks these rules. Their routers are left, and the rest are served.
_OPTIONAL_RULES = {
    "bias_target": "logits",
    "scoring_func": "sparsemixer",
    "shared_weight_func": "joint",
}
_REPLAY_USES = ("forced_ids",)
_GATE_USES = ("gate_logits", "gate_in_place")


class _Leave(Exception):
    """Says why a router stays as it is."""


class Planner:
    def __init__(self, settings: dict[str, Any], experts: bool | None) -> None:
        self.routers: Outcomes = {}
        self.gates: Outcomes = {}
        self.experts: Outcomes = {}
        self.stand_ins: list[Site | _experts.TakenExperts] = []
        self._settings = settings
        self._wants_experts = experts
        self._configs = Configs()
        self._opened: dict[str, Router] = {}
        self._block_routers: dict[nn.Module, Router] = {}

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
        for place in find(model, _experts.is_experts):
            self._plan_experts(place)

    def _take_router(self, place: Place) -> None:
        if place.owner is None:
            raise _Leave("it is outside any transformers model")
        described = self._describe(place.owner.config, place.layer)
        known = kind_name(place.module)
        if known is None:
            raise _Leave(f"moe-router does not know the class {type(place.module).__qualname__}")
        routing = dict(described["config"]["routing"])
        if (attribute := KINDS[known].block_scale) is not None:
            applied = _f32(getattr(place.around[0], attribute, 1.0))
            routing["routed_scaling_factor"] = _f32(routing["routed_scaling_factor"]) / applied
        router = self._router(routing, _device(place.module), KINDS[known].uses)
        site = Site(place.name, place.module, known, router)
        if site.is_replaced:
            raise _Leave(f"something else has already replaced its {site.kind.method}")
        gate = _take_gate(site) if self._settings.get("exact_gate") else None
        dtype = next(each.dtype for each in place.owner.parameters() if each.is_floating_point())
        if objection := try_router(site, described["model"]["hidden_size"], dtype):
            raise _Leave(objection)
        self.stand_ins.append(site)
        self.routers[place.name] = self._block_routers[place.around[0]] = router
        if gate is not None:
            self.gates[place.name] = gate

    def _plan_experts(self, place: Place) -> None:
        """Experts go with the router of their block, and stay where that does."""
        router = self._block_routers.get(place.around[0]) if place.around else None
        wanted = self._wants_experts
        if wanted is None:
            on_cpu = router is not None and router.device == "cpu"
            wanted = on_cpu and not _experts.has_fixed_implementation(place.module)
        if not wanted:
            return
        if router is None:
            self.experts[place.name] = "no router of its block was taken"
            return
        objection = _experts.objection(place.module)
        if objection is None and not router.serves(*_experts.OPERATIONS):
            objection = "its router does not serve plan, permute and combine"
        objection = objection or try_experts(place.module, router)
        self.experts[place.name] = objection or router
        if objection is None:
            self.stand_ins.append(_experts.TakenExperts.plan(place.module, router))

    def _describe(self, config: Any, layer: int | None) -> dict[str, Any]:
        try:
            return self._configs.describe(config, layer)
        except RouterError as refusal:
            raise _Leave(refusal) from None

    def _router(self, routing: dict[str, Any], device: str, uses: tuple[str, ...]) -> Router:
        key = repr((routing, device, uses))
        if key not in self._opened:
            self._opened[key] = self._open(routing, device, uses)
        return self._opened[key]

    def _open(self, routing: dict[str, Any], device: str, needed: tuple[str, ...]) -> Router:
        """Asks only for what the model uses, and then without each part that a backend may lack."""
        parts: list[tuple[str, ...]] = [_REPLAY_USES]
        if self._wants_experts or (self._wants_experts is None and device == "cpu"):
            parts.append(_experts.OPERATIONS)
        if self._settings.get("exact_gate"):
            parts.append(_GATE_USES)
        for asked in itertools.product(*[(part, ()) for part in parts]):
            uses = ["i64_ids", *needed, *itertools.chain(*asked)]
            settings = {"uses": uses, **self._settings, "exact_gate": _GATE_USES in asked}
            try:
                return Router(routing=routing, device=device, **settings)
            except UnsupportedError as error:
                refusal = error
        if any(routing[key] == value for key, value in _OPTIONAL_RULES.items()):
            raise _Leave(refusal)
        raise refusal


def _may_be_a_router(module: nn.Module) -> bool:
    return bool(kind_name(module) or _LOOKS_LIKE_A_ROUTER.search(type(module).__name__))


def _take_gate(site: Site) -> Router | str:
    gate = site.kind.gate
    if isinstance(gate, str):
        return gate
    holder = gate.holder(site.module)
    if holder is not site.module:
        # We read its weight and never call it, which would skip whatever else it does.
        own = forward_class(holder)
        if own is not nn.Linear and not is_library_class(own):
            return f"it is a {own.__module__}.{own.__qualname__}, and not a plain Linear"
        if "forward" in vars(holder) or holder._forward_pre_hooks or holder._forward_hooks:
            return "it has hooks or a forward of its own"
    if not is_plain(holder.weight):
        return "its weight is quantized, or is not f32, bf16 or f16"
    if not (site.router.config.get("exact_gate") and site.router.serves(*_GATE_USES)):
        return "its router does not compute exact logits from a weight in place"
    site.exact_gate = gate, holder
    return site.router


def _f32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32, device="cpu").item()


def _device(module: nn.Module) -> str:
    # An offloaded module's weights are on the meta device between its calls.
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    device = next(module.parameters()).device if device is None else torch.device(device)
    if device.type == "meta":
        raise InvalidArgumentError("the model is on the meta device: load its weights, then patch")
    return str(device)
