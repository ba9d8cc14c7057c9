"""Creates and loads an expert layer's parameters, in the checkpoint's own format.

The engine's loader picks this rank's experts and shard. Ours first gives it tensors that divide
evenly: a shard is padded to whole groups, and a block that it cuts becomes several smaller ones.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moe_router import Projection
from moe_router._engines.formats import DIVISOR, WHOLE, Format
from moe_router._errors import InvalidArgumentError, UnsupportedError

GATE_UP, DOWN = "w13", "w2"
_GROUP = 32


class Sizes(NamedTuple):
    experts: int  # on this rank
    hidden: int
    shard: int  # this rank's part of an expert's width, from padded_shard
    ranks: int  # that share each expert
    gated: bool
    dtype: torch.dtype


class _Cut(NamedTuple):
    """How a checkpoint's tensor becomes one that the ranks share evenly."""

    axis: int
    length: int  # of all ranks together
    repeats: int = 1


def padded_shard(form: Format, shard: int, ranks: int) -> int:
    return shard + -shard % _GROUP if form.scales and ranks > 1 else shard


def block_of(form: Format, stack: str, sizes: Sizes) -> tuple[int, int]:
    n, k = form.block
    if sizes.ranks == 1:
        return n, k
    if stack == GATE_UP:
        return math.gcd(n, sizes.shard), k
    return n, k if k == WHOLE else math.gcd(k, sizes.shard)


def create(layer: Any, form: Format, sizes: Sizes, bias: str, load: Callable[..., Any]) -> None:
    """`bias` is the parameters' suffix, or empty. `load` is the engine's weight loader."""
    layer._moe_unloaded = set()

    def add(name: str, shape: tuple[int, ...], dtype: Any, kind: str, cut: _Cut | None) -> None:
        parameter = _add(layer, name, torch.zeros((sizes.experts, *shape), dtype=dtype))
        parameter.quant_method = kind  # which tells the engine's loader how to shard a scale
        prepare = functools.partial(_prepare, layer, name, cut if sizes.ranks > 1 else None)
        parameter.weight_loader = _loader(prepare, load)
        layer._moe_unloaded.add(name)

    for stack in (GATE_UP, DOWN):
        first, width = stack == GATE_UP, sizes.shard * sizes.ranks
        parts = 2 if first and sizes.gated else 1
        outputs, inputs = (sizes.shard, sizes.hidden) if first else (sizes.hidden, sizes.shard)
        values = 2 if form.packed else 1
        cut: _Cut | None = _Cut(-2, width) if first else _Cut(-1, width // values)
        shape = parts * outputs, inputs // values
        add(f"{stack}_{form.weight}", shape, form.dtype or sizes.dtype, "", cut)
        if form.scales:
            n, k = block_of(form, stack, sizes)
            shape = parts * -(-outputs // n), -(-inputs // k)
            axis, size = (-2, n) if first else (-1, k)
            kind, cut = "block", _Cut(axis, width // size, form.block[axis] // size)
            if size == WHOLE:
                kind, cut = "channel", None
            add(f"{stack}_{form.scales}", shape, form.scale_dtype or sizes.dtype, kind, cut)
        if form.multiplier:
            add(f"{stack}_{form.multiplier}", (parts,) * first, torch.float32, "tensor", None)
            getattr(layer, f"{stack}_{form.multiplier}").fill_(math.nan)  # see check_loaded
        if bias:
            bias_cut = _Cut(-1, width) if first else None
            add(f"{stack}_{bias}", (parts * outputs,), torch.float32, "", bias_cut)
        for suffix in form.unused:
            # SGLang's Llama 4 writes one for each expert.
            parameter = _add(layer, f"{stack}_{suffix}", torch.zeros(sizes.experts))
            parameter.weight_loader = functools.wraps(load)(lambda *_, **__: True)
    layer._moe_parameters = len(layer._moe_unloaded)


def check_loaded(layer: Any, form: Format) -> None:
    """A model may skip a tensor whose name it doesn't expect. Some loaders bypass ours for all."""
    if len(layer._moe_unloaded) == layer._moe_parameters:
        return
    # Llama 4 writes the multipliers itself, over our NaN.
    multipliers = [f"{stack}_{form.multiplier}" for stack in (GATE_UP, DOWN) if form.multiplier]
    written = {name for name in multipliers if not getattr(layer, name).isnan().any()}
    if missing := layer._moe_unloaded - written:
        raise UnsupportedError(
            f"the checkpoint gave no {', '.join(sorted(missing))} to the experts "
            f"{layer.layer_name}, so it is not in the format that its config states"
        )


def projections(
    layer: Any, form: Format, sizes: Sizes, bias: str, *, interleaved: bool
) -> dict[str, Projection | None]:
    """Views of the parameters, so a weight that is updated in place is followed."""

    def projection(stack: str, part: int, parts: int) -> Projection:
        def view(suffix: str) -> Any:
            if not suffix:
                return None
            tensor = getattr(layer, f"{stack}_{suffix}").data
            if parts == 1:
                return tensor
            return tensor[:, part::parts] if interleaved else tensor.chunk(parts, 1)[part]

        block = block_of(form, stack, sizes) if form.scales else None
        multiplier = view(form.multiplier).flatten() if form.multiplier else None
        return Projection(
            view(form.weight), view(bias), view(form.scales), block, multiplier, form.packed
        )

    parts = 2 if sizes.gated else 1
    return {
        "gate_proj": projection(GATE_UP, 0, parts) if sizes.gated else None,
        "up_proj": projection(GATE_UP, parts - 1, parts),
        "down_proj": projection(DOWN, 0, 1),
    }


def _add(layer: Any, name: str, data: torch.Tensor) -> Any:
    layer.register_parameter(name, torch.nn.Parameter(data, requires_grad=False))
    return getattr(layer, name)


def _loader(prepare: Callable[..., torch.Tensor], load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)  # vLLM marks the loaders that take an expert's id
    def weight_loader(
        param: Any, loaded_weight: Any, weight_name: str, shard_id: Any, *more: Any, **named: Any
    ) -> Any:
        prepared = prepare(param.dtype, loaded_weight, shard_id)
        return load(param, prepared, weight_name, shard_id, *more, **named)

    return weight_loader


def _prepare(
    layer: Any, name: str, cut: _Cut | None, dtype: torch.dtype, tensor: Any, shard_id: Any
) -> Any:
    layer._moe_unloaded.discard(name)
    tensor = _as_stored(name, tensor, dtype)
    # gpt-oss gives no shard_id, and has cut whole groups for this rank itself.
    if cut is None or shard_id not in ("w1", "w2", "w3"):
        return tensor
    if cut.repeats > 1:
        tensor = tensor.repeat_interleave(cut.repeats, cut.axis)
    length = tensor.shape[cut.axis]
    if length >= cut.length + cut.repeats:
        raise InvalidArgumentError(f"the checkpoint's tensor for {name} is wider than its config")
    if length >= cut.length:  # by the rest of a partial block
        return tensor.narrow(cut.axis, 0, cut.length)
    shape = list(tensor.shape)
    shape[cut.axis] = cut.length
    padded = tensor.new_zeros(shape)
    padded.narrow(cut.axis, 0, length).copy_(tensor)
    return padded


def _as_stored(name: str, tensor: Any, dtype: torch.dtype) -> Any:
    if name.endswith(DIVISOR):
        return tensor.float().reciprocal()
    if tensor.dtype == dtype:
        return tensor
    if "scale" in name:  # of which bytes are E8M0
        if dtype == torch.uint8:
            return tensor.to(torch.float8_e8m0fnu).view(dtype)
        return tensor.view(torch.float8_e8m0fnu).float() if tensor.dtype == torch.uint8 else tensor
    if dtype == torch.uint8 and tensor.dtype in (torch.int8, torch.int32, torch.float4_e2m1fn_x2):
        return tensor.contiguous().view(dtype)
    if min(dtype.itemsize, tensor.dtype.itemsize) == 1 or not tensor.is_floating_point():
        raise InvalidArgumentError(
            f"the checkpoint's tensor for {name} is {tensor.dtype}, wanted {dtype} by its config"
        )
    return tensor
