"""Llama 4's, DBRX's and JetMoE's experts, for which transformers offers no implementations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from moe_router import Projection, Router
from moe_router._projection import Projections, run_experts
from moe_router.transformers import _stock
from moe_router.transformers._activations import activation_of
from moe_router.transformers._inference import is_inference, is_readable
from moe_router.transformers._review import follow
from moe_router.transformers._shadow import Shadow
from moe_router.transformers._trial import Draws, try_outputs

# (hidden_states, ids, weights) to the experts' output.
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def llama4(block: Any, experts: Experts, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Its own forward runs every expert on every token, most of them weighted by 0."""
    hidden_states = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(hidden_states)
    if is_compiling() or len(scores) == 0:
        ids = torch.arange(scores.shape[1], device=scores.device).where(scores != 0, -1)
    else:
        ids = scores.abs().topk(int(scores.count_nonzero(1).max())).indices
        scores = scores.gather(1, ids)
    return block.shared_expert(hidden_states) + experts(hidden_states, ids, scores), logits


def _dbrx(
    module: Any, experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    output = experts(hidden_states.reshape(-1, module.hidden_size), top_k_index, top_k_weights)
    return output.view(len(hidden_states), -1, module.hidden_size)


def _jetmoe(block: Any, experts: Experts, layer_input: Tensor) -> Any:
    """Its router gives the slots sorted by expert."""
    hidden_states = layer_input.flatten(0, 1)
    slots, _, weights, sizes, _ = block.router(hidden_states)
    unsorted = slots.argsort().view(len(hidden_states), -1)
    ids = torch.repeat_interleave(slots.new_tensor(sizes))[unsorted]
    return experts(hidden_states, ids, weights[unsorted]).view_as(layer_input) + block.bias


def _dbrx_projections(module: Any, *weights: Tensor) -> Projections:
    gate, up, down = (each.view(-1, module.ffn_hidden_size, module.hidden_size) for each in weights)
    return Projection(gate), Projection(up), Projection(down.mT)


def _fused_projections(_module: Any, gate_up: Tensor, down: Tensor) -> Projections:
    return None, Projection(gate_up), Projection(down)


@dataclass(frozen=True)
class _Block:
    forward: Callable[..., Any]
    skips: tuple[str, ...]  # the submodules that its class calls and `forward` does not
    weights: tuple[str, ...]
    function: str
    hidden_size: str
    projections: Callable[..., Projections]
    layout: dict[str, Any]


_BLOCKS = {
    "Llama4TextMoe": _Block(
        llama4,
        ("experts",),
        ("experts.gate_up_proj", "experts.down_proj"),
        "experts.act_fn",
        "hidden_dim",
        _fused_projections,
        {"fused": "concatenated", "transposed": 1, "weights_on_input": 1},
    ),
    "DbrxExperts": _Block(
        _dbrx,
        ("mlp",),
        ("mlp.w1", "mlp.v1", "mlp.w2"),
        "mlp.activation_fn",
        "hidden_size",
        _dbrx_projections,
        {},
    ),
    "JetMoeMoE": _Block(
        _jetmoe,
        ("input_linear", "output_linear"),
        ("input_linear.weight", "output_linear.weight"),
        "activation",
        "input_size",
        _fused_projections,
        {"fused": "concatenated"},
    ),
}


def is_block(module: nn.Module) -> bool:
    own = _stock.forward_class(module)
    return own.__name__ in _BLOCKS and _stock.is_library_class(own)


class TakenBlock(Shadow):
    """It calls the class's own forward wherever Router.experts can't serve."""

    def __init__(self, module: nn.Module, router: Router) -> None:
        super().__init__(module)
        self.router = router
        self._class_name = _stock.forward_class(module).__name__
        self._paths = [f"{name}.__class__.forward" for name in _BLOCKS[self._class_name].skips]
        self._paths.append("__class__.forward")
        self._code = [follow(module, path) for path in self._paths]

    def objection(self) -> str | None:
        if self.is_replaced or not all(map(_stock.is_stock, self._code)):
            return "something else has replaced its forward"
        if self._experts() is None:
            return "its weights are quantized, it has hooks, or the contract lacks its activation"
        return None

    def try_a_token(self) -> str | None:
        """The reason to leave the module alone, if there is one."""
        module, weight = self.module, next(self.module.parameters())
        if any(map(_stock.is_elsewhere, module.parameters())):
            return None
        block = _BLOCKS[self._class_name]
        hidden = Draws(weight.device)(1, 1, getattr(module, block.hidden_size)).to(weight.dtype)
        routes = weight.new_tensor([[0]], dtype=torch.int64), weight.new_tensor([[0.75]])
        arguments = (hidden, *routes) if block.forward is _dbrx else (hidden,)
        return try_outputs(self.forward, self.original, arguments)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        given = args[0] if args else kwargs.get("hidden_states", kwargs.get("layer_input"))
        is_served = given is not None and given.is_cpu and given.dtype is not torch.float64
        if is_served and is_inference(*args, *kwargs.values(), *module.parameters()):
            experts = self._experts()
            if experts is not None:
                return _BLOCKS[self._class_name].forward(module, experts, *args, **kwargs)
        return self.original(*args, **kwargs)

    def _experts(self) -> Experts | None:
        module, block = self.module, _BLOCKS[self._class_name]
        if any(follow(module, path) != self._code[at] for at, path in enumerate(self._paths)):
            return None
        if any(_stock.is_intercepted(getattr(module, name)) for name in block.skips):
            return None
        stored = [follow(module, path) for path in block.weights]
        activation = activation_of(module, follow(module, block.function), self.router)
        if activation is None or not all(is_readable(each) for each in stored):
            return None
        projections = block.projections(module, *stored)
        return lambda hidden_states, ids, weights: run_experts(
            self.router, hidden_states, ids, weights, projections, activation, block.layout
        )
