"""What backward does with a call."""

from collections.abc import Sequence
from typing import Any

import torch

from moe_router._errors import UnsupportedError, no_forward_mode
from moe_router._torch.call import Call


def run(call: Call, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(_Differentiated.apply(call, *inputs))


# The compiler traces backward even for a model that only runs forward, so the refusal is an
# operator, which fails only when it runs.
@torch.library.custom_op("moe_router::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: torch.Tensor) -> torch.Tensor:
    raise UnsupportedError(
        "moe_router has no gradient yet. Route under torch.no_grad(), or detach its inputs and "
        "compute differentiable weights from the ids that it returns"
    )


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


class _Differentiated(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(call.run(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shapes = [tensor.shape if tensor.requires_grad else None for tensor in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refusal = _refuse_gradient(gradients[0])
        return None, *(None if shape is None else refusal.expand(shape) for shape in ctx.shapes)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise no_forward_mode()
