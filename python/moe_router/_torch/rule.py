"""What an operation's gradient consists of."""

import abc
import math
from typing import TypeAlias

import torch

from moe_router._torch.call import Call

Tensors: TypeAlias = dict[str, torch.Tensor]


class Rule(abc.ABC):
    def extend(self, call: Call) -> Call:
        """The call, followed by the further outputs that backward needs."""
        return call

    @abc.abstractmethod
    def save(self, call: Call, tensors: Tensors) -> Tensors:
        """What backward needs, of the inputs and outputs or made from them."""

    @abc.abstractmethod
    def backward(self, call: Call, saved: Tensors, incoming: Tensors, wanted: set[str]) -> Tensors:
        """The gradients of the `wanted` inputs, in any shape and type, from those of outputs."""


def rows(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix, with the leading dimensions as one."""
    # Not flatten, which autograd's is_grads_batched can't pass.
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def only(tensors: Tensors, *names: str) -> Tensors:
    """Those of the named tensors that are there."""
    return {name: tensors[name] for name in names if name in tensors}
