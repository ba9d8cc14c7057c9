"""Expert ids as users hand them over, and the names under which routes hold them."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe_router import InvalidArgumentError

NO_ROUTE = -1
NO_TOKEN = -1
_AGAIN = "#"


def track_name(router: str, earlier_calls: int) -> str:
    """A router that runs several times in one pass has a track for each: name, name#1, name#2."""
    return f"{router}{_AGAIN}{earlier_calls}" if earlier_calls else router


def router_name(track: str) -> str:
    return track.partition(_AGAIN)[0]


def is_track_name(track: str) -> bool:
    return re.fullmatch(f"[^{_AGAIN}]*({_AGAIN}[1-9][0-9]*)?", track) is not None


def in_beam_search(token_ids: Tensor) -> Tensor:
    """A beam changes its row from step to step, so these must equal no sequence's token ids."""
    return NO_TOKEN - 1 - token_ids


def as_mask(attention_mask: Any) -> Tensor:
    mask = torch.as_tensor(attention_mask, device="cpu")
    if (other := mask[(mask != 0) & (mask != 1)]).numel():
        raise InvalidArgumentError(f"attention_mask holds {other[0].item()}, wanted only 0 and 1")
    return mask.bool()


def as_tensor(ids: Any, what: str) -> Tensor:
    """Takes a tensor, a NumPy array or nested lists, of any integer type, and keeps the type."""
    if isinstance(ids, Tensor):
        if not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
            return ids
    else:
        try:
            ids = np.asarray(ids)
        except ValueError as error:
            raise InvalidArgumentError(f"{what} are not an array: {error}") from error
        if ids.dtype.kind in "iu":
            # A copy: torch takes no read-only buffer, negative stride or foreign byte order.
            return torch.from_numpy(ids.astype(f"{ids.dtype.kind}{ids.itemsize}", order="C"))
    raise InvalidArgumentError(
        f"{what} are {ids.dtype}, wanted integers such as uint8, int32 or int64"
    )


def checked(ids: Tensor, num_experts: int, what: str) -> Tensor:
    """The ids as int32. Each row, along the last axis, names experts or is all -1.

    No router picks an expert twice, so a row of zeros is one that an engine did not capture.
    """
    wide = ids.long()
    wrong = (wide < (NO_ROUTE if ids.dtype.is_signed else 0)) | (wide >= num_experts)
    if wrong.any():
        at = wrong.nonzero()[0].tolist()
        raise InvalidArgumentError(
            f"{what} hold {ids[tuple(at)].item()} at {at}, which is outside 0 to {num_experts - 1}"
        )
    missing = wide == NO_ROUTE
    partly = missing.any(-1) & ~missing.all(-1)
    if partly.any():
        at = partly.nonzero()[0].tolist()
        raise InvalidArgumentError(
            f"{what} hold {wide[tuple(at)].tolist()} at {at}, "
            "wanted a row of experts or a row of -1, and not one that is partly -1"
        )
    is_captured = wide.any(-1, keepdim=True) | (wide.shape[-1] == 1)
    return wide.where(is_captured, NO_ROUTE).int()
