"""Recorded routes, and the file that stores them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moe_router import InvalidArgumentError, UnsupportedError

_FORMAT = "moe_router.routes"
_VERSION = "1"


@dataclass(eq=False)
class Routes:
    """The experts that a model's routers picked."""

    ids: dict[str, Tensor] = field(default_factory=dict)
    """By the router module's name: batch, position, k."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file with one tensor per router."""
        tensors = {name: ids.cpu().contiguous().clone() for name, ids in self.ids.items()}
        save_file(tensors, path, metadata={"format": _FORMAT, "version": _VERSION})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Routes:
        try:
            with safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise InvalidArgumentError(f"{path} does not hold recorded routes")
                if metadata.get("version") != _VERSION:
                    raise UnsupportedError(
                        f"{path} holds routes of version {metadata.get('version')!r}, "
                        f"and this release reads version {_VERSION}"
                    )
                # A copy, so that the file can be overwritten while the routes are in use.
                return cls({name: file.get_tensor(name).clone() for name in file.offset_keys()})
        except SafetensorError as error:
            raise InvalidArgumentError(f"{path} is not a safetensors file: {error}") from error
