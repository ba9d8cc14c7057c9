"""The models' own routing functions that we know, as settings and inputs.

A function is recognised by its name. trial.py then checks that it still computes what we think.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from moe_router._engines import tables
from moe_router._engines.routers import Custom, Routers, Rule, plain_settings
from moe_router._router import Router

# Where a tensor is kept. It is looked up at each call, as the model's own function does.
Attribute = tuple[Any, str]


class CustomLayer(NamedTuple):
    device: str
    num_experts: int
    top_k: int
    custom: Custom

    def rule(self) -> Rule:
        routing = plain_settings(self.num_experts, self.top_k) | dict(self.custom.settings)
        return Rule(routing, self.custom.uses, optional=True)


class Formula:
    """A function that is one call of ours."""

    uses: tuple[str, ...] = ()

    def __init__(self, settings: dict[str, Any], **tensors: Attribute) -> None:
        self.tensors = {name: at for name, at in tensors.items() if getattr(*at) is not None}
        settings = settings | {"use_correction_bias": "correction_bias" in self.tensors}
        scales = ("expert_scale",) if "expert_scale" in self.tensors else ()
        self.custom = Custom(tuple(settings.items()), (*self.uses, *scales))

    def count_experts(self, gating: torch.Tensor) -> int:
        return gating.shape[-1]

    def prepare(self, routers: Routers, layer: CustomLayer) -> Router | str:
        """Creates every router that `route` needs, and gives the one that it is passed."""
        return routers.decide(layer)

    def route(
        self, router: Router, hidden_states: torch.Tensor, gating: torch.Tensor, **inputs: Any
    ) -> Any:
        for name, (owner, attribute) in self.tensors.items():
            inputs[name] = beside(gating, getattr(owner, attribute))
        return router.route(gating, **inputs)

    def trial_inputs(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden states and the `gating_output` that stand for these logits."""
        return logits, logits

    def original(self, function: Any, top_k: int, renormalize: bool) -> Callable[..., Any]:
        """The model's own code, as a function of the hidden states and `gating_output`."""
        return lambda hidden, gating: function(
            hidden_states=hidden, gating_output=gating, topk=top_k, renormalize=renormalize
        )


class WithGate(Formula):
    """Grok's function is handed the gate's weight in place of logits."""

    uses = ("hidden_states", "gate_in_place")

    def count_experts(self, gating: torch.Tensor) -> int:
        return gating.shape[0]

    def route(
        self, router: Router, hidden_states: torch.Tensor, gating: torch.Tensor, **inputs: Any
    ) -> Any:
        return router.route(hidden_states=hidden_states, gate_weight=gating, **inputs)

    def trial_inputs(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # Tensor cores round f32 operands, and keep these exactly.
        experts = logits.shape[1]
        hidden = torch.nn.functional.pad(logits.half().float(), (0, -experts % 256))
        return hidden, torch.eye(experts, hidden.shape[1], dtype=hidden.dtype, device=hidden.device)


class BestOfEachGroup(Formula):
    """Intern-S1-Pro picks in each group apart, and weighs by the softmax over all experts."""

    uses = ("forced_ids",)
    _in_group: Router

    def __init__(self, settings: dict[str, Any], groups: int) -> None:
        super().__init__(settings)
        self._groups = groups

    def prepare(self, routers: Routers, layer: CustomLayer) -> Router | str:
        sizes = layer.num_experts // self._groups, layer.top_k // self._groups
        in_group = routers.decide(CustomLayer(layer.device, *sizes, Custom(())))
        if isinstance(in_group, str):
            return in_group
        self._in_group = in_group
        return routers.decide(layer)

    def route(
        self, router: Router, hidden_states: torch.Tensor, gating: torch.Tensor, **inputs: Any
    ) -> Any:
        by_group = gating.unflatten(1, (self._groups, -1))
        firsts = tables.table(gating.device, range, 0, gating.shape[1], by_group.shape[2])
        picks = self._in_group.route(by_group.flatten(0, 1))[1].unflatten(0, by_group.shape[:2])
        return router.route(gating, forced_ids=(picks + firsts[:, None]).flatten(1), **inputs)


class InklingGate(Formula):
    """vLLM's Inkling selects in its gate, shared experts included. Its function slices that."""

    def __init__(self, gate: Any) -> None:
        settings = {
            "num_experts": gate.n_routed_experts,
            "scoring_func": "sigmoid",
            "renormalize": True,
            "renormalize_epsilon": 0,
            "routed_scaling_factor": gate.route_scale,
            "num_fused_shared_experts": gate.n_shared_experts,
            "shared_weight_func": "joint",
        }
        super().__init__(
            settings, correction_bias=(gate, "bias"), global_scale=(gate, "global_scale")
        )
        self.gate = gate

    def route(
        self, router: Router, hidden_states: torch.Tensor, gating: torch.Tensor, **inputs: Any
    ) -> Any:
        return self.select_experts(router, gating)

    def select_experts(self, router: Router, gating: torch.Tensor) -> Any:
        gate = self.gate
        # The gate is padded to a multiple of 8 rows.
        weights, ids = router.route(gating[:, : gate.n_total_experts], correction_bias=gate.bias)
        return weights if gate.global_scale is None else weights.mul_(gate.global_scale), ids

    def trial_inputs(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        columns = torch.arange(len(self.gate.weight), device=logits.device) % logits.shape[1]
        return logits, logits[:, columns].contiguous()

    def original(self, function: Any, top_k: int, renormalize: bool) -> Callable[..., Any]:
        return lambda _, gating: type(self.gate).select_experts(self.gate, gating)


def beside(logits: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """An offloaded parameter stays in host memory, wherever a layer holds it outside a module."""
    return tensor if tensor.device == logits.device else tensor.to(logits.device, non_blocking=True)


def _sigmoid(renormalize: bool, **more: Any) -> dict[str, Any]:
    return {"scoring_func": "sigmoid", "renormalize": renormalize, **more}


def _keyword(function: Any, name: str) -> Attribute:
    return SimpleNamespace(**function.keywords), name


def _afmoe(function: Any, renormalize: bool) -> Formula:
    return Formula(_sigmoid(renormalize), correction_bias=_keyword(function, "expert_bias"))


def _cohere(function: Any, renormalize: bool) -> Formula:
    return Formula(_sigmoid(renormalize))


def _gemma(function: Any, renormalize: bool) -> Formula:
    # A method in vLLM, and a closure in SGLang.
    owner = getattr(function, "__self__", None)
    if owner is None:
        owner = SimpleNamespace(**inspect.getclosurevars(function).nonlocals)
    return Formula({"renormalize": True}, expert_scale=(owner, "per_expert_scale"))


def _grok(function: Any, renormalize: bool) -> Formula:
    return WithGate({"logit_softcap": function.args[0]})


def _inkling(function: Any, renormalize: bool) -> Formula:
    return InklingGate(function.__self__.gate)


def _intern(function: Any, renormalize: bool) -> Formula:
    block, settings = function.__self__, {"renormalize": renormalize}
    groups = block.n_groups if hasattr(block, "n_groups") else block.router_n_groups
    return BestOfEachGroup(settings, groups) if groups > 1 else Formula(settings)


def _llama(function: Any, renormalize: bool) -> Formula:
    return Formula(_sigmoid(False))


def _nemotron_function(function: Any, renormalize: bool) -> Formula:
    settings = _sigmoid(renormalize, bias_target="logits")
    return Formula(settings, correction_bias=_keyword(function, "bias"))


def _nemotron_method(function: Any, renormalize: bool) -> Formula:
    block = function.__self__
    factor = block.routed_scaling_factor
    settings = _sigmoid(renormalize, bias_target="logits", routed_scaling_factor=factor)
    return Formula(settings, correction_bias=(block.gate, "e_score_correction_bias"))


def _phi(function: Any, renormalize: bool) -> Formula:
    return Formula({"scoring_func": "sparsemixer"})


_KNOWN: dict[str, Callable[[Any, bool], Formula]] = {
    "AfmoeMoE._custom_routing_function": _afmoe,
    "Gemma4MoE.__init__.<locals>.routing_function": _gemma,
    "Gemma4Router.routing_function": _gemma,
    "InklingMoE._select_routed": _inkling,
    "InternS1ProMoeSparseMoeBlock._custom_routing_function": _intern,
    "InternS1ProTextDecoderLayer._custom_routing_function": _intern,
    "Llama4MoE.custom_routing_function": _llama,
    "NemotronShortcutMoE.route_logit_space": _nemotron_method,
    "cohere2_sigmoid_topk": _cohere,
    "fused_moe_router_shim": _grok,
    "phimoe_routing_function": _phi,
    "route_logit_space": _nemotron_function,
    "token_choice_with_bias": _cohere,
}


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__name__)


def recognise(function: Any, renormalize: bool) -> Formula | str:
    """The function's formula, or why we have none."""
    name = name_of(function)
    if name not in _KNOWN:
        return f"the model has its own routing function, {name}"
    try:
        return _KNOWN[name](function, renormalize)
    except (AttributeError, IndexError) as error:
        return f"its routing function, {name}, keeps its settings where we don't look ({error})"
