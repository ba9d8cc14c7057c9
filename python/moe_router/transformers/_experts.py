"""The experts implementation `moe_router`, and how `patch` gives it to a module."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from moe_router import Router, RouterError
from moe_router.transformers._grouped import OPERATIONS, run_grouped, up_projection
from moe_router.transformers._stock import forward_class, is_elsewhere, is_library_class, is_plain
from moe_router.transformers._trial import Draws

NAME = "moe_router"
# None is what a module built outside any model has, and means eager.
_REPLACEABLE = (NAME, "auto", "eager", "batched_mm", "grouped_mm", None)
_WIDENS_WHEN_EAGER = "OpenAIPrivacyFilterExperts"
_ROUTED_EXPERTS = re.compile(r"(?<!Shared)Experts$")
# The operations on experts ignore the routing settings.
ANY_ROUTING = {"num_experts": 1, "top_k": 1, "scoring_func": "none", "renormalize": False}


class ExpertsRouter(Router):
    def __repr__(self) -> str:
        backend = self.info["backend"]
        return f"<Router: experts by {backend['name']} ({backend['isa']}) on {self.device}>"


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
    named = _ROUTED_EXPERTS.search(forward_class(module).__name__)
    return "is_transposed" in vars(module) or named is not None


def has_fixed_implementation(experts: nn.Module) -> bool:
    """Whether transformers offers no choice for this class of its own, as for Llama 4's."""
    return is_library_class(forward_class(experts)) and "is_transposed" not in vars(experts)


def objection(experts: Any) -> str | None:
    """Why this module stays as it is, if there is a reason that needs no trial."""
    if has_fixed_implementation(experts):
        return "transformers offers no choice of implementation for its class"
    if not is_library_class(forward_class(experts)):
        return f"{type(experts).__qualname__} has kernels of its own"
    if (chosen := experts.config._experts_implementation) not in _REPLACEABLE:
        return f"it runs the experts implementation {chosen!r}"
    if "forward" in vars(experts) and "_old_forward" not in vars(experts):
        return "something else has already replaced its forward"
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
    hidden, ids = (
        hidden.to(weight.dtype),
        torch.tensor([[len(weight) - 1, 0]], device=weight.device),
    )
    arguments = hidden, ids, hidden.new_tensor([[0.75, 0.25]])
    try:
        wanted = forward_class(experts).forward(experts, *arguments)  # type: ignore[attr-defined]
    except Exception as error:
        return f"its own forward fails on a trial token ({type(error).__name__}: {error})"
    try:
        found = run_grouped(router, experts, *arguments)
    except RouterError:
        raise
    except (AttributeError, RuntimeError, TypeError) as error:
        return f"it is not as this release of moe-router knows it ({error})"
    is_alike = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    # Loose enough for 16 bits, and false of NaN.
    if is_alike and (found.float() - wanted.float()).norm() <= 0.05 * wanted.float().norm():
        return None
    return "on a trial token its own forward gives another result, or NaN"


# For a model that names the implementation without `patch`.
_routers: dict[str, Router] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _open_router(device: str) -> str:
    """Runs even while a model is being compiled, where no Router can be made."""
    if device not in _routers:
        _routers[device] = ExpertsRouter(routing=ANY_ROUTING, device=device, uses=list(OPERATIONS))
    return device


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    config, device = self.config, str(hidden_states.device)
    is_taken = isinstance(config, _TakenConfig)
    if hidden_states.dtype is torch.float64 or (is_taken and device != config.router.device):
        eager = inspect.unwrap(forward_class(self).forward)  # type: ignore[attr-defined]
        own = config.replaced if is_taken and config.replaced != NAME else "eager"
        run = moe.ALL_EXPERTS_FUNCTIONS.get(own, eager)
        return run(self, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
    if not is_taken:
        device = _open_router(device)
    router = config.router if is_taken else _routers[device]
    return run_grouped(router, self, hidden_states, top_k_index, top_k_weights)


moe.ExpertsInterface.register(NAME, _forward)
