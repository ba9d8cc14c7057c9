"""Recorded routes, and the file that stores them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router.transformers._from_engine import ids_by_router
from moe_router.transformers._ids import as_tensor
from moe_router.transformers._places import layer_order

_FORMAT = "moe_router.routes"
_VERSION = "1"


@dataclass(eq=False)
class Routes:
    """The experts that a model's routers picked."""

    ids: dict[str, Tensor] = field(default_factory=dict)
    """By the router module's name: batch, position, k. A row of -1 has no route.

    NumPy arrays and integers of any width serve too.
    """

    @classmethod
    def from_engine(
        cls,
        model: nn.Module,
        arrays: Iterable[Any],
        attention_mask: Any = None,
        packed: bool = False,
    ) -> Routes:
        """Takes SGLang's or vLLM's `routed_experts` of each sequence: [tokens, all layers, k].

        Row j belongs to the sequence's j-th unmasked position, and the last may have no row.
        Without a mask each sequence is one longer than its array, and padded on the right.
        With `packed` the sequences are joined in one batch row, without any padding.
        """
        return cls(ids_by_router(model, arrays, attention_mask, packed))

    def __getitem__(self, index: Any) -> Routes:
        """routes[a:b] is a micro-batch, and routes[a:b, c:d] also cuts its positions."""
        sequences, *positions = index if isinstance(index, tuple) else (index,)
        if len(positions) > 1 or not all(isinstance(each, slice) for each in positions):
            raise TypeError(f"routes take sequences and a slice of positions, not {index!r}")
        tensors = self._tensors()
        if len(sizes := {len(ids) for ids in tensors.values()}) != 1:
            raise InvalidArgumentError(
                f"a micro-batch needs one batch size, and these routes hold {sorted(sizes)}"
            )

        def cut(ids: Tensor) -> Tensor:
            batch = ids[sequences]
            batch = batch if batch.ndim == ids.ndim else batch[None]
            return batch[:, positions[0]] if positions else batch

        return type(self)({name: cut(ids) for name, ids in tensors.items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file with one tensor per router."""
        tensors = {name: ids.cpu().contiguous().clone() for name, ids in self._tensors().items()}
        # safetensors sorts its tensors by type and name.
        metadata = {"format": _FORMAT, "version": _VERSION, "order": json.dumps(list(tensors))}
        save_file(tensors, path, metadata=metadata)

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
                names = _in_order(file.offset_keys(), metadata.get("order"), path)
                # A copy, so that the file can be overwritten while the routes are in use.
                return cls({name: file.get_tensor(name).clone() for name in names})
        except SafetensorError as error:
            raise InvalidArgumentError(f"{path} is not a safetensors file: {error}") from error

    def _tensors(self) -> dict[str, Tensor]:
        return {name: as_tensor(ids, f"the routes of {name!r}") for name, ids in self.ids.items()}


def _in_order(names: list[str], order: str | None, path: object) -> list[str]:
    if order is None:
        return sorted(names, key=layer_order)
    try:
        return sorted(names, key=json.loads(order).index)
    except (AttributeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{path}: its metadata's `order` is not a JSON list of its tensors' names"
        ) from error
