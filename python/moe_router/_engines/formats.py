"""The formats of experts' weights, under the names that both engines give their parameters."""

import contextlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch

WHOLE = 1 << 30  # a block size that covers any axis


class Format(NamedTuple):
    name: str
    dtype: torch.dtype | None = None  # of the stored weight; None is the model's
    packed: str | None = None
    weight: str = "weight"
    scales: str = ""
    scale_dtype: torch.dtype | None = None
    block: tuple[int, int] = (1, WHOLE)
    multiplier: str = ""
    unused: tuple[str, ...] = ("input_scale",)  # a checkpoint may hold these too


FLOAT = Format("unquantized", unused=())
_FP8 = Format("FP8", torch.float8_e4m3fn, scale_dtype=torch.float32)
TENSOR_FP8 = _FP8._replace(name="per-tensor FP8", multiplier="weight_scale")
MXFP8 = _FP8._replace(name="MXFP8", scales="weight_scale", scale_dtype=torch.uint8, block=(1, 32))
MXFP4 = Format("MXFP4", torch.uint8, "fp4", "weight", "weight_scale", torch.uint8, (1, 32))
NVFP4 = MXFP4._replace(
    name="NVFP4", scale_dtype=torch.float8_e4m3fn, block=(1, 16), multiplier="weight_scale_2"
)
_INT4 = Format("int4", torch.uint8, "int4", "weight_packed", "weight_scale")
DIVISOR = "weight_global_scale"  # compressed-tensors stores the multiplier's reciprocal


def of_fp8_config(quant_config: Any, *_: Any, **__: Any) -> Format | None:
    if not quant_config.is_checkpoint_fp8_serialized:  # the engine is to quantize it
        return None
    if getattr(quant_config, "is_fp4_experts", False):
        return MXFP4._replace(scales="weight_scale_inv")
    if getattr(quant_config, "use_mxfp8", False):
        return MXFP8._replace(scales="weight_scale_inv")
    if quant_config.weight_block_size is None:
        return TENSOR_FP8
    n, k = quant_config.weight_block_size
    return _FP8._replace(name="block FP8", scales="weight_scale_inv", block=(n, k))


def of_nvfp4_config(quant_config: Any, *_: Any, **__: Any) -> Format | None:
    plain = (
        quant_config.is_checkpoint_nvfp4_serialized and quant_config.group_size == NVFP4.block[1]
    )
    return NVFP4 if plain and not getattr(quant_config, "weight_scale_encoding", None) else None


def is_compressed_tensors(config: Any) -> bool:
    return hasattr(config, "target_scheme_map")


def of_compressed_tensors(config: Any, layer: Any, projections: list[str]) -> Format | None:
    config._add_fused_moe_to_target_scheme_map()
    first, *others = (config.get_scheme_dict(layer, name) for name in projections)
    if any(other != first for other in others) or getattr(config, "transform_config", None):
        return None
    return FLOAT if first is None else _of_scheme(first["weights"])


def _of_scheme(scheme: Any) -> Format | None:
    if not scheme.symmetric or scheme.actorder in ("group", "dynamic"):
        return None
    group = (1, scheme.group_size or WHOLE)
    scaled_fp8 = _FP8._replace(scales="weight_scale")
    match scheme.type, scheme.num_bits, scheme.strategy:
        case "int", 4, "group" | "channel":
            return _INT4._replace(block=group, unused=("weight_shape", "input_scale"))
        case "float", 4, "group" if group == MXFP4.block:
            return MXFP4._replace(weight="weight_packed")
        case "float", 4, "tensor_group" if group == NVFP4.block:
            unused_scale = ("input_global_scale",)
            return NVFP4._replace(weight="weight_packed", multiplier=DIVISOR, unused=unused_scale)
        case "float", 8, "group" if group == MXFP8.block:
            return MXFP8
        case "float", 8, "block":
            return scaled_fp8._replace(name="block FP8", block=tuple(scheme.block_structure))
        case "float", 8, "channel":
            return scaled_fp8._replace(name="per-channel FP8")
        case "float", 8, "tensor":
            return TENSOR_FP8
    return None


# For each of an engine's classes, the format that goes with its constructor's arguments.
Readers = Mapping[str, Callable[..., Format | None]]


class _Chosen(BaseException):
    pass


def of_method(readers: Readers, make_method: Callable[[], Any]) -> Format | None:
    """The format of the method that `make_method` chooses, if we read it.

    The engine's config knows which layers are quantized and how, but the method that it makes
    raises where it has no kernel. So we stop it at the constructor.
    """
    with contextlib.ExitStack() as patches:
        for target, read in readers.items():
            patches.enter_context(_stopping(pkgutil.resolve_name(target), read))
        try:
            return FLOAT if make_method() is None else None
        except _Chosen as chosen:
            found: Format | None = chosen.args[0]
            return found


def _stopping(kind: Any, read: Callable[..., Format | None]) -> Any:
    original = kind.__init__

    def construct(method: Any, *args: Any, **kwargs: Any) -> None:
        if type(method) is kind:
            raise _Chosen(read(*args, **kwargs))
        original(method, *args, **kwargs)

    return mock.patch.object(kind, "__init__", construct)
