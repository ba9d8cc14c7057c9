"""The experts implementation `moe_router`, and how `patch` gives it to a module."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from moe_router import Router
from moe_router.transformers._grouped import OPERATIONS, run_grouped, up_projection
from moe_router.transformers._inference import run_native
from moe_router.transformers._stock import (
    forward_class,
    is_elsewhere,
    is_library_class,
    is_plain,
    is_stock,
)
from moe_router.transformers._trial import Draws, try_outputs

NAME = "moe_router"
# None is what a module built outside any model has, and means eager.
_REPLACEABLE = (NAME, "auto", "eager", "batched_mm", "grouped_mm", None)
_WIDENS_WHEN_EAGER = "OpenAIPrivacyFilterExperts"
_ROUTED_EXPERTS = re.compile(r"(?<!Shared)Experts$")
# The operations on experts ignore the routing settings.
ANY_ROUTING = {"num_experts": 1, "top_k": 1, "scoring_func": "none", "renormalize": False}


class ExpertsRouter(Router):
    _purpose = "experts"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_native = self.device == "cpu" and self.serves("experts")
        self.dispatches = self.serves(*OPERATIONS)


class _TakenConfig:
    """An experts module's own view of its model's config, which other models may share.

    It names our implementation until someone sets another on the model.
    """

    def __init__(self, config: Any, router: Router) -> None:
        self.model_config = config
        self.router = router
        self.replaced = config._experts_implementation

    @property
    def _experts_implementation(self) -> Any:
        chosen = self.model_config._experts_implementation_internal
        return NAME if chosen == self.replaced else chosen

    def __getattr__(self, name: str) -> Any:
        if name == "model_config" or name.startswith("__"):  # as pickle and copy ask
            raise AttributeError(name)
        return getattr(self.model_config, name)


class TakenExperts:
    """One experts module of a model, while it runs our implementation."""

    def __init__(self, module: Any, config: _TakenConfig) -> None:
        self._module = module
        self._config = config

    @classmethod
    def plan(cls, module: Any, router: Router) -> TakenExperts:
        return cls(module, _TakenConfig(module.config, router))

    def install(self) -> None:
        self._module.config = self._config

    def remove(self) -> None:
        if self._module.config is self._config:
            self._module.config = self._config.model_config


def taken_experts_of(model: nn.Module) -> list[TakenExperts]:
    return [
        TakenExperts(module, config)
        for module in model.modules()
        if isinstance(config := vars(module).get("config"), _TakenConfig)
    ]


def is_experts(module: nn.Module) -> bool:
    """Whether it takes an experts implementation, or is named like the modules that do."""
    own = forward_class(module)
    is_named = not is_library_class(own) and _ROUTED_EXPERTS.search(own.__name__) is not None
    return is_named or "is_transposed" in vars(module)


def objection(experts: Any) -> str | None:
    """Why this module stays as it is, if there is a reason that needs no trial."""
    if not is_library_class(forward_class(experts)):
        return f"{type(experts).__qualname__} has kernels of its own"
    if (chosen := experts.config._experts_implementation) not in _REPLACEABLE:
        return f"it runs the experts implementation {chosen!r}"
    is_shadowed = "forward" in vars(experts) and "_old_forward" not in vars(experts)
    if is_shadowed or not is_stock(type(experts).forward):
        return "something else has replaced its forward"
    if "has_gate" not in vars(experts):
        return "this release of transformers does not say how its experts are built"
    for name in (up_projection(experts), "down_proj"):
        if not is_plain(getattr(experts, name, None)):
            return f"its {name} is quantized, or is not f32, bf16 or f16"
    widens = chosen == "eager" and forward_class(experts).__name__ == _WIDENS_WHEN_EAGER
    if widens and experts.down_proj.dtype != torch.float32:
        return "its eager code multiplies 16-bit weights in f32, which the grouped product can't"
    return None


@torch.no_grad()
def try_experts(experts: Any, router: Router) -> str | None:
    """One token and two experts, since a real layer's weights take a while to read."""
    if any(map(is_elsewhere, experts.parameters())):
        return None
    weight = getattr(experts, up_projection(experts))
    hidden = Draws(weight.device)(1, weight.shape[1 if experts.is_transposed else 2])
    ids = torch.tensor([[len(weight) - 1, 0]], device=weight.device)
    arguments = hidden.to(weight.dtype), ids, weight.new_tensor([[0.75, 0.25]])
    own = forward_class(experts).forward.__get__(experts)  # type: ignore[attr-defined]
    return try_outputs(functools.partial(_run, router, experts), own, arguments)


# For a model that names the implementation without `patch`.
_routers: dict[str, Router] = {}


def default_router(device: str) -> Router:
    device = _open_router(device)
    return _routers[device]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _open_router(device: str) -> str:
    """Runs even while a model is being compiled, where no Router can be made."""
    if device not in _routers:
        uses = [*OPERATIONS, "experts"] if device == "cpu" else list(OPERATIONS)
        _routers[device] = ExpertsRouter(routing=ANY_ROUTING, device=device, uses=uses)
    return device


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    device = "cpu" if hidden_states.is_cpu else str(hidden_states.device)
    config = self.config
    router = config.router if isinstance(config, _TakenConfig) else default_router(device)
    if hidden_states.dtype is torch.float64 or device != router.device:
        return _run_own(self, hidden_states, top_k_index, top_k_weights)
    return _run(router, self, hidden_states, top_k_index, top_k_weights)


def _run(router: Router, experts: Any, *routed: Tensor) -> Tensor:
    # A model that 0.2.0 pickled has a plain Router, which dispatches.
    if getattr(router, "is_native", False):
        output = run_native(router, experts, *routed)
        if output is not None:
            return output
    if getattr(router, "dispatches", True):
        return run_grouped(router, experts, *routed)
    return _run_own(experts, *routed)


def _run_own(experts: Any, *routed: Tensor) -> Tensor:
    """By the implementation that we replaced."""
    name = experts.config.replaced if isinstance(experts.config, _TakenConfig) else NAME
    eager = inspect.unwrap(forward_class(experts).forward)  # type: ignore[attr-defined]
    run = eager if name == NAME else moe.ALL_EXPERTS_FUNCTIONS.get(name, eager)
    output: Tensor = run(experts, *routed)
    return output


moe.ExpertsInterface.register(NAME, _forward)
