"""Expands a quantized matrix with plain torch, for what does not run on packed weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def widen_elements(elements: Tensor, packed: str | None) -> Tensor:
    if not packed:
        return elements.float()
    codes = torch.stack([elements & 15, elements >> 4], -1).flatten(1)
    values = [*_E2M1, *(-x for x in _E2M1)] if packed == "fp4" else range(-8, 8)
    return torch.tensor(values, dtype=torch.float32, device=codes.device)[codes.int()]


def widen_scales(scales: Tensor) -> Tensor:
    """Bytes are E8M0, for which older torch has no type."""
    if scales.dtype is torch.uint8:
        return (scales.float() - 127).exp2().masked_fill(scales == 255, torch.nan)
    return scales.float()


def spread(scales: Tensor, block: Iterable[int], shape: torch.Size) -> Tensor:
    """A scale for each element of a matrix, or one that broadcasts along an axis."""
    for axis, size in enumerate(block):
        if scales.shape[axis] > 1:
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return scales
