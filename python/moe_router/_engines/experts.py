"""What both engines need to run a layer's experts with our kernel, on a CPU."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from moe_router._engines import VARIABLE, expert_weights
from moe_router._engines.expert_weights import Sizes
from moe_router._engines.formats import Format
from moe_router._engines.routers import Routers, Service
from moe_router._errors import UnsupportedError
from moe_router._router import Router

FEATURE = "running the experts"
LORA = "LoRA on experts needs the engine's kernel"
_PLAIN_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai")


class Activation(NamedTuple):
    name: str
    limit: float | None = None
    up_limit: float | None = None
    alpha: float | None = None
    interleaved: bool = False  # gate and up take turns, row by row


class Experts:
    """One layer's."""

    def __init__(self, router: Router, form: Format, activation: Activation) -> None:
        self.router, self.format, self._activation = router, form, activation
        self._arguments: dict[str, Any] = {}

    def bind(self, layer: Any, sizes: Sizes, bias: str, *, weights_on_input: bool) -> None:
        """Takes the loaded weights, and runs a token so that whatever can fail does so now."""
        if hasattr(layer, "_moe_unloaded"):
            expert_weights.check_loaded(layer, self.format)
        name, limit, up_limit, alpha, interleaved = self._activation
        self._arguments = {
            **expert_weights.projections(layer, self.format, sizes, bias, interleaved=interleaved),
            "activation": name,
            "limit": limit,
            "up_limit": up_limit,
            "alpha": alpha,
            "weights_on_input": weights_on_input,
        }
        hidden = torch.zeros(1, sizes.hidden, dtype=sizes.dtype)
        self.run(
            hidden, torch.ones(1, 1, dtype=torch.float32), torch.zeros(1, 1, dtype=torch.int32)
        )

    def run(self, hidden: Any, weights: Any, ids: Any, expert_map: Any = None) -> Any:
        return self.router.experts(hidden, weights, ids, expert_map=expert_map, **self._arguments)


def choose(
    routers: Routers,
    form: Format | None,
    activation: Activation | str,
    obstacle: str | None,
    has_faster_kernel: Callable[[Format], bool],
) -> Experts | str:
    """Our experts for a layer, or why the engine keeps them."""
    if obstacle:
        return obstacle
    if form is None:
        return "we don't read the format of its weights"
    if isinstance(activation, str):
        return activation
    if activation.interleaved and form.block[0] > 1:
        return "its gate and up are interleaved within a block of scales"
    # The engines' CPU kernels drop most clamps without a word.
    may_keep = routers.replace_experts is None and activation.name in _PLAIN_ACTIVATIONS
    if may_keep and has_faster_kernel(form):
        return "the engine has a kernel for this CPU; `replace_experts: true` runs ours"
    router = routers.decide(Service("experts", "cpu", ("experts",)))
    return router if isinstance(router, str) else Experts(router, form, activation)


def review(routers: Routers, layers: dict[str, Any], device: str) -> Iterator[tuple[str, Any]]:
    """What runs each layer's experts, for the log."""
    if routers.replace_experts is False or (device != "cpu" and not routers.replace_experts):
        return
    unhooked = "our hook did not apply" if device == "cpu" else "we run experts only on a CPU"
    for name, layer in layers.items():
        chosen = getattr(layer, "_moe_experts", unhooked)
        if isinstance(chosen, Experts):
            ours = getattr(layer.quant_method, "experts", None) is chosen
            if not ours:
                raise UnsupportedError(
                    f"{type(layer.quant_method).__name__} has replaced our method in {name}. Set "
                    f"`replace_experts: false` in {VARIABLE}'s file to leave the experts to it"
                )
            yield f"{name} ({chosen.format.name})", chosen.router
        elif routers.replace_experts:
            raise UnsupportedError(f"{VARIABLE} sets replace_experts, but not for {name}: {chosen}")
        else:
            yield f"{name}'s weights", chosen
