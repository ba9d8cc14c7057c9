"""A Gate's own copy of a torch tensor."""

import torch
from torch.utils.hooks import unserializable_hook

from moe_router._errors import UnsupportedError
from moe_router._torch import private


def take(tensor: torch.Tensor) -> torch.Tensor:
    # As a parameter, its shape and address are static to the compiler. Outside inference mode,
    # it gets a version counter. It outlives any torch.func transform that is running.
    with torch.inference_mode(False), private.without_torch_func():
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        copy = torch.nn.Parameter(copy, requires_grad=tensor.is_floating_point())
        if copy.requires_grad:
            copy.register_hook(_refuse_gradient)
        copy.requires_grad = tensor.requires_grad
        return copy


def overwrite(copy: torch.Tensor, tensor: torch.Tensor) -> None:
    with private.without_torch_func():
        copy.requires_grad = tensor.requires_grad
        copy.detach().copy_(tensor.detach())


@unserializable_hook  # type: ignore[untyped-decorator]
def _refuse_gradient(_gradient: torch.Tensor) -> None:
    """Otherwise the caller's weight would silently stop learning."""
    raise UnsupportedError(
        "a prepared gate is a copy, so no gradient reaches the tensors that it was prepared from. "
        "Pass gate_weight= to train them, or prepare the gate from detached tensors"
    )
