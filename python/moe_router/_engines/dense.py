"""Expands a checkpoint's FP8 and FP4 dense layers as they load, for engines without a kernel.

The engine builds those layers unquantized, so it shards and fuses them as it would any others.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from moe_router._engines import formats
from moe_router._engines.routers import Routers
from moe_router._errors import UnsupportedError
from moe_router._torch.dequantize import spread, widen_elements, widen_scales

_ROUTED = re.compile(r"\bexperts\.")
_ROLES = {
    "weight": "elements",
    "weight_packed": "elements",
    "weight_scale": "scales",
    "weight_scale_inv": "scales",
    "weight_scale_2": "multiplier",
    formats.DIVISOR: "divisor",
}
_UNUSED = ("input_scale", "input_global_scale", "activation_scale", "weight_shape")
_STORED = (torch.float8_e4m3fn, torch.uint8)


def must_expand(routers: Routers, config: Any, *, has_fp8_kernel: bool) -> bool:
    """`config` is the engine's own description of the checkpoint's quantization, or None."""
    if config is None or routers.replace_experts is False:
        return False
    if formats.is_compressed_tensors(config):
        schemes = [scheme["weights"] for scheme in config.target_scheme_map.values()]
        if getattr(config, "transform_config", None) or any(s.type != "float" for s in schemes):
            return False
        sizes = [n for s in schemes for n in (s.group_size or 1, *(s.block_structure or ()))]
        lacks_kernel = not has_fp8_kernel or any(scheme.num_bits == 4 for scheme in schemes)
        return lacks_kernel and _are_powers_of_two(n for n in sizes if n > 0)
    if config.get_name() == "modelopt_fp4":
        return formats.of_nvfp4_config(config) is not None
    serialized = getattr(config, "is_checkpoint_fp8_serialized", False) or getattr(
        config, "is_checkpoint_mxfp8_serialized", False
    )
    known = config.get_name() in ("fp8", "mxfp8", "modelopt", "modelopt_fp8", "modelopt_mxfp8")
    block = getattr(config, "weight_block_size", None) or ()
    return bool(serialized) and known and _are_powers_of_two(block) and not has_fp8_kernel


def _are_powers_of_two(block_sizes: Iterable[int]) -> bool:
    """`_block` knows a block's size by the shapes alone, which is safe for these."""
    return all(n & (n - 1) == 0 for n in block_sizes)


def expand_on_load(routers: Routers, model: Any, expert_layers: Iterable[Any]) -> None:
    routed = {id(parameter) for layer in expert_layers for parameter in layer.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float8_e4m3fn and id(parameter) not in routed:
            raise UnsupportedError(f"the model keeps {name} in FP8, for which a CPU has no kernel")
    model.load_weights = functools.partial(_load, routers, model.load_weights, bool(routed))


def _load(
    routers: Routers, load: Callable[..., Any], routes: bool, weights: Any, *args: Any, **kw: Any
) -> Any:
    return load(_expanded(routers, weights, routes), *args, **kw)


def _expanded(routers: Routers, weights: Iterable[Any], routes: bool) -> Iterator[Any]:
    waiting: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in weights:
        layer, _, suffix = name.rpartition(".")
        role = _ROLES.get(suffix)
        if routes and (_ROUTED.search(name) or tensor.dim() > 2):
            yield name, tensor
        elif role and (role != "elements" or tensor.dtype in _STORED):
            parts = waiting.setdefault(layer, {})
            parts[role] = tensor.clone()  # a streaming loader reuses its buffer
            if _is_whole(parts):
                routers.warn("expands the quantized dense layers, for which this CPU has no kernel")
                yield f"{layer}.weight", _decode(layer, **waiting.pop(layer))
        elif suffix not in _UNUSED:
            yield name, tensor
    for layer, parts in waiting.items():
        raise UnsupportedError(
            f"the checkpoint has only the {' and '.join(parts)} of {layer}, wanted FP8 or FP4 "
            "elements with their scales"
        )


def _is_whole(parts: dict[str, torch.Tensor]) -> bool:
    nvfp4 = "scales" in parts and parts["scales"].dtype == torch.float8_e4m3fn
    return {"elements", "scales"} <= parts.keys() and len(parts) == 2 + nvfp4


def _decode(
    layer: str, elements: Any, scales: Any, multiplier: Any = 1.0, divisor: Any = 1.0
) -> torch.Tensor:
    weight = widen_elements(elements, "fp4" if elements.dtype == torch.uint8 else None)
    scales = widen_scales(scales) * multiplier / divisor
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    block = [_block(layer, length, scales.shape[axis]) for axis, length in enumerate(weight.shape)]
    return weight.mul_(spread(scales, block, weight.shape))


def _block(layer: str, length: int, count: int) -> int:
    size = 1 << (-(-length // count) - 1).bit_length()
    if -(-length // size) != count:
        raise UnsupportedError(
            f"{layer} has {count} scales along {length} weights, wanted blocks of a power of two"
        )
    return size
