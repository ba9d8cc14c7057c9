"""From a call by names to the operators. torch.compile traces all of this."""

from typing import Any

import torch

from moe_router import _native
from moe_router._errors import InvalidArgumentError, UnsupportedError
from moe_router._torch import private
from moe_router._torch.call import pack

_ROLES = _native.TENSORS


def call(
    operation: str,
    settings: str,
    inputs: dict[str, Any],
    options: dict[str, int],
    outputs: dict[str, Any],
) -> tuple[Any, ...]:
    """Takes and gives what _native.Router.call does."""
    roles = _ROLES[operation]
    read: dict[str, torch.Tensor] = {}
    counts: dict[str, torch.Tensor] = {}
    for name, tensor in inputs.items():
        if roles.get(name, "output") == "output":
            raise TypeError(f"{operation} has no input named '{name}'")
        if tensor is not None:
            (counts if roles[name] == "counts" else read)[name] = _tensor(name, tensor)
    buffers = {name: _tensor(name, given) for name, given in outputs.items() if given is not None}
    for name in counts:
        if name in outputs:
            raise InvalidArgumentError(f"{name} is both given and named in emit")
    written = {**buffers, **counts}
    if written and _under_torch_func():
        raise UnsupportedError(
            f"moe_router can't write to {', '.join(written)} under vmap or torch.func: use what "
            "the call returns"
        )

    if len(buffers) == len(outputs):
        arguments = pack(operation, settings, read, options, list(written))
        torch.ops.moe_router.call_out.default(*arguments, list(written.values()))
        return tuple(buffers.values())

    # `call` changes no tensor, which suits autograd. What it returns is then copied or added.
    names = [*outputs, *counts]
    made = torch.ops.moe_router.call.default(*pack(operation, settings, read, options, names))
    results = []
    for name, result in zip(names, made):  # noqa: B905, since torch 2.6 can't trace `strict`
        target = counts.get(name, buffers.get(name))
        if target is not None:
            _deliver(name, result, target, roles[name] == "counts")
        results.append(result if target is None else target)
    return tuple(results[: len(outputs)])


def grouped_topk(*arguments: Any) -> tuple[Any, ...]:
    return tuple(torch.ops.moe_router.grouped_topk.default(*arguments))


def _under_torch_func() -> bool:
    return not torch.compiler.is_dynamo_compiling() and private.is_under_torch_func()


def _tensor(name: str, given: object) -> torch.Tensor:
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{name} is of type {type(given).__name__}, wanted a torch tensor")
    if given.layout != torch.strided or given.is_nested:
        raise InvalidArgumentError(f"{name} is not a dense tensor with memory of its own")
    return given


def _deliver(name: str, result: torch.Tensor, target: torch.Tensor, add: bool) -> None:
    if (target.dtype, target.shape, target.device) != (result.dtype, result.shape, result.device):
        raise InvalidArgumentError(f"{name} is {_describe(target)}, wanted {_describe(result)}")
    if target.numel() > 1 and target.stride(-1) == 0:
        raise InvalidArgumentError(f"{name} has a stride of 0, wanted a place for each element")
    if add:
        target.add_(result)
    else:
        target.copy_(result)


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
