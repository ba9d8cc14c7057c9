"""The prepared gate behind a weight tensor, since an operator can be given no handle."""

import weakref
from typing import NamedTuple

import torch

from moe_router import _native


class _Prepared(NamedTuple):
    gate: _native.Gate
    contents: object


# An entry goes when its weight's memory does, so that an address is never mistaken for another's.
_gates: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, _Prepared]] = (
    weakref.WeakKeyDictionary()
)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    # As a parameter, its shape and address are static to the compiler. Outside inference mode,
    # it gets a version counter.
    with torch.inference_mode(False):
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(copy, requires_grad=tensor.requires_grad)


def remember(
    router: _native.Router, gate: _native.Gate, weight: torch.Tensor, bias: torch.Tensor | None
) -> None:
    known = _gates.setdefault(weight.untyped_storage(), {})
    known[_key(router, weight, bias)] = _Prepared(gate, _contents(weight, bias))


def find(router: _native.Router, weight: torch.Tensor, bias: torch.Tensor | None) -> _native.Gate:
    """Prepares the gate at first sight, and refreshes it if torch has seen its tensors change."""
    prepared = _gates.get(weight.untyped_storage(), {}).get(_key(router, weight, bias))
    if prepared is None:
        gate = router.prepare_gate(weight, bias)
    elif prepared.contents == _contents(weight, bias):
        return prepared.gate
    else:
        gate = prepared.gate
        router.refresh_gate(gate, weight, bias)
    remember(router, gate, weight, bias)
    return gate


def _key(router: _native.Router, weight: torch.Tensor, bias: torch.Tensor | None) -> object:
    bias_kind = None if bias is None else (bias.shape, bias.dtype)
    return router, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, bias_kind


def _contents(weight: torch.Tensor, bias: torch.Tensor | None) -> object:
    if bias is None:
        return _version(weight)
    place = weakref.ref(bias.untyped_storage()), bias.storage_offset(), bias.stride()
    return _version(weight), _version(bias), place


def _version(tensor: torch.Tensor) -> object:
    # An inference tensor counts no changes, so it never compares as unchanged.
    return object() if tensor.is_inference() else tensor._version
