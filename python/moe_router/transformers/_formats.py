"""The quantized weights in a checkpoint, as Projections, whatever names their format gives them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_router import InvalidArgumentError, Projection, UnsupportedError
from moe_router._torch.dequantize import spread, widen_elements, widen_scales

METHODS = ("fp8", "mxfp8", "mxfp4", "modelopt", "compressed-tensors")
_REFUSED_METHODS = {"gptq": "GPTQ", "awq": "AWQ"}
_SERVED = "moe-router loads FP8, MXFP8, MXFP4, NVFP4 and symmetric int4"

# What follows the weight's own name. Those with a dot replace its ".weight".
_ELEMENTS = ("_packed", "_blocks")
_PARTS = {
    "scales": ("_scale_inv", "_scale", "_scales", "_weight_scale", ".scale", ".qscale_weight"),
    "multiplier": ("_scale_2", "_weight_scale_2"),
    "divisor": ("_global_scale",),
    "zero point": ("_zero_point",),
    "order of groups (g_idx)": ("_g_idx",),
    "AWQ scale": (".pre_quant_scale",),
    "shape": ("_shape",),
}
# They serve quantized activations and caches, which we don't have.
_UNUSED = ("input_scale", "activation_scale", "input_global_scale", "input_zero_point")
_UNUSED_IN_ATTENTION = ("k_scale", "v_scale", "q_scale", "kv_scale")


def why_left(settings: Mapping[str, Any]) -> str | None:
    """Why transformers loads a checkpoint with this quantization_config. Raises the refusals."""
    method = _method(settings)
    algorithm = str(settings.get("quant_algo", ""))
    if method in _REFUSED_METHODS or "AWQ" in algorithm or "INT" in algorithm:
        name = _REFUSED_METHODS.get(method, algorithm)
        raise UnsupportedError(f"the checkpoint is quantized with {name!r}; {_SERVED}")
    if method not in METHODS:
        return f"its quant_method is {method!r}"
    for scheme in _schemes(settings):
        if scheme.get("symmetric") is False:
            raise UnsupportedError(f"the checkpoint's weights have zero points; {_SERVED}")
        if scheme.get("type") == "int" and scheme.get("num_bits") != 4:
            return f"its weights are integers of {scheme.get('num_bits')!r} bits"
    if settings.get("transform_config"):
        return "it has a transform_config"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "its weights are stored sparsely"
    return None


def _method(settings: Mapping[str, Any]) -> str:
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    return str(getattr(method, "value", method)).lower()


def _schemes(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """How compressed-tensors and ModelOpt describe each group of weights."""
    for group in (settings.get("config_groups") or {}).values():
        if isinstance(group, Mapping) and group.get("weights"):
            yield group["weights"]


@dataclass(frozen=True)
class Quantized:
    """One weight of a checkpoint: a matrix, or one for each expert. Nothing is read until asked."""

    name: str
    """The name that it would have unquantized."""
    stored: dict[str, Any]
    """The elements and the parts, as tensors or as safetensors' slices."""
    settings: Mapping[str, Any]
    is_transposed: bool = False
    """Whether a stack is [L, K, N] unquantized. gpt-oss's blocks are [L, N, K] even so."""

    @property
    def shape(self) -> list[int]:
        """Of the elements as stored."""
        return _shape(self.stored["elements"])

    @property
    def is_stack(self) -> bool:
        return len(self.shape) > 2

    def check(self) -> None:
        """Refuses what not even expanding would get right."""
        for part in ("zero point", "order of groups (g_idx)", "AWQ scale"):
            if part in self.stored and (
                part != "zero point" or self.stored[part][...].bool().any()
            ):
                raise UnsupportedError(f"{self.name!r} comes with its {part}; {_SERVED}")

    def read(self) -> Projection:
        parts = {part: tensor[...] for part, tensor in self.stored.items()}
        weight, scales = parts["elements"], parts["scales"]
        if weight.ndim == 4:
            weight = weight.flatten(2)
        elif weight.ndim == 3 and self.is_transposed:
            weight, scales = weight.mT.contiguous(), scales.mT if scales.ndim == 3 else scales
        weight, packed = self._elements(weight if weight.ndim == 3 else weight[None])
        scales = _as_grids(scales, weight, self.is_stack)
        multiplier = parts["multiplier"].float() if "multiplier" in parts else None
        if "divisor" in parts:
            multiplier = 1 / parts["divisor"].float()
        if multiplier is not None:
            if multiplier.numel() not in (1, len(weight)):
                found = list(multiplier.shape)
                raise UnsupportedError(f"{self.name!r} has global scales of shape {found}")
            multiplier = multiplier.reshape(-1).expand(len(weight))
        shape = weight.shape[1], weight.shape[2] * (2 if packed else 1)
        return Projection(weight, None, scales, self._block(shape, scales), multiplier, packed)

    def _elements(self, weight: Tensor) -> tuple[Tensor, str | None]:
        if weight.dtype is torch.int32:
            return weight.view(torch.uint8), "int4"
        if weight.dtype is torch.int8 and _method(self.settings) != "fp8":
            raise UnsupportedError(f"{self.name!r} is int8; {_SERVED}")
        if str(weight.dtype).startswith("torch.float8"):
            return weight, None
        return weight.view(torch.uint8), "fp4"

    def _block(self, shape: tuple[int, int], scales: Tensor) -> tuple[int, int]:
        """Edge blocks may be partial, so the scales' shape alone can't tell."""
        stated = [self.settings.get("weight_block_size")]
        for scheme in _schemes(self.settings):
            stated += [scheme.get("block_structure"), (1, scheme.get("group_size") or shape[1])]
        usual = [shape, (1, shape[1]), (1, 32), (1, 16), (128, 128)]
        for n, k in [*filter(None, stated), *usual]:
            if n > 0 and k > 0 and (-(-shape[0] // n), -(-shape[1] // k)) == scales.shape[1:]:
                return n, k
        raise InvalidArgumentError(
            f"{self.name!r} is {shape[0]} by {shape[1]}, and its scales are "
            f"{list(scales.shape[1:])}, which fits no block size of the quantization_config"
        )

    def __getitem__(self, _everything: object) -> Tensor:
        """Expanded, as transformers reads a slice of a file."""
        projection = self.read()
        expanded = [decode(projection, at) for at in range(len(projection.weight))]
        if self.is_stack:
            return torch.stack(expanded).mT if self.is_transposed else torch.stack(expanded)
        return expanded[0]


def find_quantized(checkpoint: dict[str, Any], settings: Mapping[str, Any]) -> list[Quantized]:
    """Takes each quantized weight's tensors out of `checkpoint`."""
    found = []
    for key in [key for key, tensor in checkpoint.items() if _may_be_elements(tensor)]:
        name = next((key.removesuffix(end) for end in _ELEMENTS if key.endswith(end)), key)
        stem = name.removesuffix(".weight")
        keys = {
            part: candidate
            for part, endings in _PARTS.items()
            for end in endings
            if (candidate := (stem if end[0] == "." else name) + end) in checkpoint
        }
        # Inkling2Loop's own converter reads the weights that have an amax.
        if "scales" in keys and f"{name}_amax" not in checkpoint:
            stored = {part: checkpoint.pop(at) for part, at in (keys | {"elements": key}).items()}
            found.append(Quantized(name, stored, settings))
    for key, tensor in list(checkpoint.items()):
        if found and (key.endswith(_UNUSED) or key.rpartition(".")[2] in _UNUSED_IN_ATTENTION):
            del checkpoint[key]
        elif (
            settings and key.endswith((".weight", "_proj", *_ELEMENTS)) and _may_be_elements(tensor)
        ):
            raise InvalidArgumentError(f"{key!r} is {_dtype(tensor)}, and its scales are missing")
    return found


def decode(projection: Projection, expert: int) -> Tensor:
    """One matrix in f32."""
    weight = widen_elements(projection.weight[expert], projection.packed)
    scales = widen_scales(projection.scales[expert])
    if projection.multiplier is not None:
        scales = scales * projection.multiplier[expert]
    return weight * spread(scales, projection.block or (), weight.shape)


def _as_grids(scales: Tensor, weight: Tensor, is_stack: bool) -> Tensor:
    """[L, rows, columns]. Formats leave out axes of 1, and ModelOpt's blocks have two more."""
    if scales.numel() == 1:
        return scales.reshape(1, 1, 1).expand(len(weight), 1, 1)
    scales = scales if is_stack else scales[None]
    return scales.reshape(len(scales), scales.shape[1] if scales.ndim > 1 else 1, -1)


def _may_be_elements(tensor: Any) -> bool:
    narrow = ("F8", "F4", "U8", "I8", "I32", "float8", "float4", "uint8", "int8", "int32")
    return _dtype(tensor).startswith(narrow) and len(_shape(tensor)) >= 2


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype)[6:] if isinstance(tensor, Tensor) else str(tensor.get_dtype())


def _shape(tensor: Any) -> list[int]:
    return list(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())
