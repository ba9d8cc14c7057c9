"""A call on fake or meta tensors: the checks of a real call, and the outputs' shapes."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from moe_router import _open
from moe_router._errors import InvalidArgumentError
from moe_router._torch.call import Call

_config = functools.lru_cache(maxsize=64)(_open.parse)


class _Traced(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | None, ...]


def check(call: Call, inputs: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor] = ()) -> None:
    """Symbolic sizes are checked by their example values, which adds no guard."""
    given = call.name_inputs(inputs)
    written = call.name_outputs(buffers) if buffers else {}
    _check_devices(call, given | written)
    traced = {
        name: _Traced(tensor.dtype, tuple(map(_example, tensor.shape)))
        for name, tensor in (given | written).items()
    }
    # A size that depends on the data has no example, and is checked when the graph runs.
    if all(None not in tensor.shape for tensor in traced.values()):
        _config(call.settings).check(
            call.operation,
            {name: traced[name] for name in call.inputs},
            call.options,
            {name: traced.get(name) if buffers else None for name in call.outputs},
            _open.find_open(call.settings),
        )


def outputs(call: Call, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    given = call.name_inputs(inputs)
    rows = _config(call.settings).shapes(call.operation, call.options)
    # What each letter stands for. T may be several dimensions, and tensors of values come first.
    sizes: dict[str | int, Sequence[Any]] = {}
    named = [name for name in rows if name in given]
    for name in sorted(named, key=lambda name: not given[name].is_floating_point()):
        shape, dims = tuple(given[name].shape), rows[name][1]
        parts = (shape[:-1], shape[-1:]) if len(dims) == 2 else (shape,)
        for dim, part in zip(dims, parts, strict=True):
            if isinstance(dim, str):
                sizes.setdefault(dim, part)
    if call.operation == "plan":
        sizes |= _plan_sizes(given["ids"].numel(), int(rows["counts"][1][0]), call.options)

    first: torch.Tensor = given[named[0]]

    def empty(dtype: str, dims: Sequence[str | int]) -> torch.Tensor:
        shape = [size for dim in dims for size in sizes.get(dim, (dim,))]
        return first.new_empty(shape, dtype=getattr(torch, dtype) if dtype else None)

    return [empty(*rows[name]) for name in call.outputs]


def _plan_sizes(slots: Any, experts: int, options: Mapping[str, int]) -> dict[str | int, list[Any]]:
    """kit::plan_rows, for a number of slots that may be symbolic."""
    block = options.get("block_size", 1)
    runs = torch.sym_min(slots, experts + options.get("empty_slots", 0))
    blocks = (slots + (runs + 1) * (block - 1)) // block
    return {"M": [blocks * block], "M / B": [blocks]}


def _example(size: int | torch.SymInt) -> int | None:
    if isinstance(size, int):
        return size
    node: Any = size.node
    return int(node.hint) if node.has_hint() else None


def _check_devices(call: Call, tensors: Mapping[str, torch.Tensor]) -> None:
    """One meta tensor among real ones would otherwise give outputs that nothing has written."""
    real = {name: tensor.device for name, tensor in tensors.items() if tensor.device.type != "meta"}
    if not real:
        return
    first, device = next(iter(real.items()))
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise InvalidArgumentError(
                f"{name} is on {tensor.device}, wanted {device} like {first}"
            )
    # Any other kind of device may share the host's memory, which only its backend can tell.
    router = _open.find_open(call.settings)
    wanted = json.loads(router.describe() if router else call.settings).get("device", "")
    kind = wanted.partition(":")[0]
    if kind in ("cpu", "cuda") and device.type != kind:
        raise InvalidArgumentError(f"{first} is on {device}, wanted the router's device, {wanted}")
