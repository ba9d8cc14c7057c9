"""A Gate's own copy of a torch tensor."""

import torch


def take(tensor: torch.Tensor) -> torch.Tensor:
    # As a parameter, its shape and address are static to the compiler. Outside inference mode,
    # it gets a version counter.
    with torch.inference_mode(False):
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(copy, requires_grad=tensor.requires_grad)


def overwrite(copy: torch.Tensor, tensor: torch.Tensor) -> None:
    copy.requires_grad_(tensor.requires_grad).detach().copy_(tensor.detach())
