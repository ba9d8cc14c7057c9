"""The experts implementation `moe_router`: plan, permute, the grouped products, combine."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.integrations import moe

from moe_router import Plan, Router
from moe_router.transformers._places import forward_class, is_library_class, is_plain

NAME = "moe_router"
OPERATIONS = ("plan", "permute", "combine")
# None is what a module built outside any model has, and means eager.
_REPLACEABLE = (NAME, "auto", "eager", "batched_mm", "grouped_mm", None)
_CPU_HAS_GROUPED_MM = torch.__version__ >= "2.11"  # for any alignment of the weights
_COMPILES_GROUPED_MM = torch.__version__ >= "2.16"  # in any type, not only bf16
_WIDENS_WHEN_EAGER = "OpenAIPrivacyFilterExperts"
_ROUTED_EXPERTS = re.compile(r"(?<!Shared)Experts$")


def run_experts(
    router: Router, experts: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    # Each product empties the caches, so all that can be looked up before the first one is.
    up_name = up_projection(experts)
    up, down = getattr(experts, up_name), experts.down_proj
    if not experts.is_transposed:
        up, down = up.mT, down.mT
    multiply = torch._grouped_mm if _skips_wrapper(down) else moe._grouped_mm
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    bare = not (experts.has_bias or getattr(experts, "_is_expert_parallel", False))
    normed = getattr(experts, "has_post_expert_norm", False)

    plan = router.plan(ids, num_experts=experts.num_experts)
    ends = plan.offsets[1:]
    rows = router.permute(hidden_states, plan)
    rows = multiply(rows if rows.dtype is up.dtype else rows.to(up.dtype), up, offs=ends)
    rows = activate(rows if bare else _finish(experts, up_name, rows, plan))
    rows = multiply(rows if rows.dtype is down.dtype else rows.to(down.dtype), down, offs=ends)
    rows = rows if bare else _finish(experts, "down_proj", rows, plan)
    if normed:
        rows = experts._apply_post_expert_norm(rows, _row_experts(plan))
    output: Tensor = router.combine(rows, weights, plan)
    return output if output.dtype is hidden_states.dtype else output.to(hidden_states.dtype)


def _skips_wrapper(down: Tensor) -> bool:
    """transformers' wrapper knows where torch lacks the grouped product, but it slows decode.

    Eagerly that is its checks. Compiled, it loops in Python for any type but bf16.
    """
    if not (_CPU_HAS_GROUPED_MM and down.is_cpu):
        return False
    if not is_compiling():
        return True
    # That loop takes rows of any length, and torch's product only multiples of 16 bytes.
    aligned = all(size * down.element_size() % 16 == 0 for size in down.shape[1:])
    return _COMPILES_GROUPED_MM and aligned and not torch.is_grad_enabled()


def up_projection(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _finish(experts: Any, projection: str, rows: Tensor, plan: Plan) -> Tensor:
    if experts.has_bias:
        rows = rows + getattr(experts, f"{projection}_bias")[_row_experts(plan)]
    if getattr(experts, "_is_expert_parallel", False):
        # Other ranks' slots leave a tail of rows that the product writes in neither direction.
        rows = rows.masked_fill(plan.block_experts[:, None] < 0, 0)
    return rows


def _row_experts(plan: Plan) -> Any:
    return plan.block_experts.long().clamp(min=0)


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


# For a model that names the implementation without `patch`. Dispatch ignores the routing settings.
_ANY_ROUTING = {"num_experts": 1, "top_k": 1, "scoring_func": "none", "renormalize": False}
_routers: dict[str, Router] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _open_router(device: str) -> str:
    """Runs even while a model is being compiled, where no Router can be made."""
    if device not in _routers:
        _routers[device] = Router(routing=_ANY_ROUTING, device=device, uses=list(OPERATIONS))
    return device


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if isinstance(config := self.config, _TakenConfig):
        router = config.router
    else:
        device = _open_router(str(hidden_states.device))
        router = _routers[device]
    return run_experts(router, self, hidden_states, top_k_index, top_k_weights)


moe.ExpertsInterface.register(NAME, _forward)
