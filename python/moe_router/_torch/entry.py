"""From a call by names to the operators. torch.compile traces all of this."""

from typing import Any

import torch

from moe_router import _native
from moe_router._errors import InvalidArgumentError, UnsupportedError
from moe_router._torch import count_operators, private
from moe_router._torch.call import pack

_ROLES = _native.TENSORS


def call(
    operation: str,
    settings: str,
    inputs: dict[str, Any],
    options: dict[str, Any],
    outputs: dict[str, Any],
) -> tuple[Any, ...]:
    """Takes and gives what _native.Router.call does."""
    roles = _ROLES[operation]
    read: dict[str, torch.Tensor] = {}
    loads: dict[str, torch.Tensor] = {}
    for name, tensor in inputs.items():
        if roles.get(name, "output") == "output":
            raise TypeError(f"{operation} has no input named '{name}'")
        if tensor is not None:
            (loads if roles[name] == "counts" else read)[name] = _tensor(name, tensor)
    buffers = {name: _tensor(name, given) for name, given in outputs.items() if given is not None}
    for name in loads:
        if name in outputs:
            raise InvalidArgumentError(f"{name} is both given and named in emit")
    targets = {**buffers, **loads}
    if targets and _under_torch_func():
        raise UnsupportedError(
            f"moe_router can't write to {', '.join(targets)} under vmap or torch.func: use what "
            "the call returns"
        )

    names = [*outputs, *loads]
    if len(buffers) == len(outputs):
        made = [
            torch.zeros_like(target, dtype=torch.int32) if roles[name] == "counts" else target
            for name, target in targets.items()
        ]
        torch.ops.moe_router.call_out.default(
            *pack(operation, settings, read, options, names), made
        )
    else:
        # `call` changes no tensor, which suits autograd. What it returns is then copied or added.
        made = torch.ops.moe_router.call.default(*pack(operation, settings, read, options, names))
    results = []
    for name, result in zip(names, made):  # noqa: B905, since torch 2.6 can't trace `strict`
        target = targets.get(name, result)
        if target is not result:
            _deliver(name, result, target, roles[name] == "counts")
        results.append(target)
    return tuple(results[: len(outputs)])


def _under_torch_func() -> bool:
    return not torch.compiler.is_dynamo_compiling() and private.is_under_torch_func()


def _tensor(name: str, given: object) -> torch.Tensor:
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{name} is of type {type(given).__name__}, wanted a torch tensor")
    if given.layout != torch.strided or given.is_nested:
        raise InvalidArgumentError(f"{name} is not a dense tensor with memory of its own")
    return given


def _deliver(name: str, result: torch.Tensor, target: torch.Tensor, add: bool) -> None:
    fits = target.dtype == result.dtype or (add and target.dtype == torch.int64)
    if not fits or (target.shape, target.device) != (result.shape, result.device):
        raise InvalidArgumentError(f"{name} is {_describe(target)}, wanted {_describe(result)}")
    if target.numel() > 1 and target.stride(-1) == 0:
        raise InvalidArgumentError(f"{name} has a stride of 0, wanted a place for each element")
    if add:
        count_operators.add(target, result)
    else:
        target.copy_(result)


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
