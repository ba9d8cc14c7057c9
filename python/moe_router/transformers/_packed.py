"""The module that holds a layer's quantized experts as the checkpoint has them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from moe_router import Projection, Router
from moe_router._projection import run_experts
from moe_router._torch import private
from moe_router.transformers import _blocks
from moe_router.transformers._activations import activate, activation_of
from moe_router.transformers._experts import default_router
from moe_router.transformers._formats import decode
from moe_router.transformers._inference import function_of


class PackedProjection(private.KeepsTypes):
    """Its parameters are frozen."""

    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self.block, self.packed = projection.block, projection.packed
        for name in ("weight", "bias", "scales", "multiplier"):
            tensor = getattr(projection, name)
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, False))

    def read(self) -> Projection:
        own = self.__dict__[private.PARAMETERS]
        return Projection(
            own["weight"], own["bias"], own["scales"], self.block, own["multiplier"], self.packed
        )

    def extra_repr(self) -> str:
        return f"{self.packed or 'fp8'}, block={self.block}"


class PackedExperts(nn.Module):
    """`family` is the model's own module without its weights, which still has the activation."""

    def __init__(
        self, family: nn.Module, projections: dict[str, Projection], router: Router
    ) -> None:
        super().__init__()
        self.family, self.router = family, router
        self.num_experts = len(projections["down_proj"].weight)
        self.weights_on_input = type(family).__name__ == "Llama4TextExperts"
        for name, projection in projections.items():
            self.add_module(name, PackedProjection(projection))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return self.compute(hidden_states, top_k_index, top_k_weights)
        trained = [each for each in self.parameters() if each.requires_grad]
        return _differentiably(self, top_k_index, hidden_states, top_k_weights, *trained)

    def compute(self, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Any:
        family = self.__dict__[private.CHILDREN]["family"]
        activation = activation_of(family, function_of(family), self.router)
        if activation is None or not hidden_states.is_cpu or hidden_states.dtype is torch.float64:
            output = torch.zeros_like(hidden_states, dtype=torch.float32)
            for expert in self.experts_among(ids):
                output.index_add_(0, *self.one_expert(expert, hidden_states, ids, weights))
            return output.to(hidden_states.dtype)
        layout = {"weights_on_input": 1} if self.weights_on_input else {}
        return run_experts(
            self.router, hidden_states, ids, weights, self._read(), activation, layout
        )

    def experts_among(self, ids: Tensor) -> list[int]:
        return [expert for expert in ids.unique().tolist() if 0 <= expert < self.num_experts]

    def one_expert(
        self, expert: int, hidden_states: Tensor, ids: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Its tokens and their weighted outputs, by torch in f32."""

        def project(projection: Projection, rows: Tensor) -> Tensor:
            bias = None if projection.bias is None else projection.bias[expert].float()
            return linear(rows, decode(projection, expert), bias)

        gate, up, down = self._read()
        tokens, slots = torch.where(ids == expert)
        rows, weights = hidden_states[tokens].float(), weights[tokens, slots, None].float()
        rows = rows * weights if self.weights_on_input else rows
        gated = None if gate is None else project(gate, rows)
        rows = project(
            down, activate(self.family, function_of(self.family), gated, project(up, rows))
        )
        return tokens, (rows if self.weights_on_input else rows * weights).float()

    def _read(self) -> tuple[Projection | None, Projection, Projection]:
        own: Any = self.__dict__[private.CHILDREN]
        gate = own["gate_proj"].read() if "gate_proj" in own else None
        return gate, own["up_proj"].read(), own["down_proj"].read()


class TakenPacked:
    """Packed experts while they run on the backend and threads that `patch` was given."""

    def __init__(self, experts: PackedExperts, router: Router) -> None:
        self._experts, self._router = experts, router

    def install(self) -> None:
        self._experts.router = self._router

    def remove(self) -> None:
        self._experts.router = default_router("cpu")


def taken_packed_of(model: nn.Module) -> list[TakenPacked]:
    return [TakenPacked(x, x.router) for x in model.modules() if isinstance(x, PackedExperts)]


class _Differentiated(torch.autograd.Function):
    """Keeps no decoded weight: the backward pass decodes one expert at a time."""

    @staticmethod
    def forward(context: Any, experts: PackedExperts, ids: Tensor, *inputs: Tensor) -> Any:
        context.experts, context.trained = experts, inputs[2:]
        context.save_for_backward(ids, *inputs[:2])
        return experts.compute(inputs[0], ids, inputs[1])

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, *saved = context.saved_tensors
        hidden_states, weights = (each.detach().float().requires_grad_() for each in saved)
        inputs = hidden_states, weights, *context.trained
        totals = [torch.zeros_like(each) for each in inputs]
        for expert in context.experts.experts_among(ids):
            with torch.enable_grad():
                tokens, rows = context.experts.one_expert(expert, hidden_states, ids, weights)
            parts = torch.autograd.grad(rows, inputs, gradient[tokens].float())
            for total, part in zip(totals, parts, strict=True):
                total += part
        return None, None, *totals


_differentiably = torch.compiler.disable(_Differentiated.apply)


def packed_llama4(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    return _blocks.llama4(block, block.experts, hidden_states)
