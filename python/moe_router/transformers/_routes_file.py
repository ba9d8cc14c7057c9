"""The safetensors file that stores routes."""

from __future__ import annotations

import json
import os
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router.transformers._places import layer_order

_FORMAT = "moe_router.routes"
_TOKEN_TENSORS = {"1": (), "2": ("token_ids", "attention_mask")}  # by version


def write(
    path: str | os.PathLike[str],
    ids: dict[str, Tensor],
    token_tensors: dict[str, Tensor | None],
    num_experts: dict[str, int] | None,
) -> None:
    if taken := sorted(ids.keys() & token_tensors.keys()):
        raise InvalidArgumentError(f"routes.ids holds {taken[0]!r}, which is no router's name")
    # safetensors sorts its tensors by type and name.
    metadata = {"format": _FORMAT, "version": "2", "order": json.dumps(list(ids))}
    if num_experts:
        metadata["num_experts"] = json.dumps(num_experts)
    tensors = {name: each for name, each in {**ids, **token_tensors}.items() if each is not None}
    save_file({name: t.cpu().contiguous().clone() for name, t in tensors.items()}, path, metadata)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of Routes."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise InvalidArgumentError(f"{path} does not hold recorded routes")
            if (version := metadata.get("version")) not in _TOKEN_TENSORS:
                raise UnsupportedError(
                    f"{path} holds routes of version {version!r}, "
                    "and this release reads versions 1 and 2"
                )
            # A copy, so that the file can be overwritten while the routes are in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except SafetensorError as error:
        raise InvalidArgumentError(f"{path} is not a safetensors file: {str(error)!r}") from error
    fields: dict[str, Any] = {name: tensors.pop(name, None) for name in _TOKEN_TENSORS[version]}
    names = _in_order(list(tensors), metadata.get("order"), path)
    fields["ids"] = {name: tensors[name] for name in names}
    fields["num_experts"] = _num_experts(metadata.get("num_experts"), path)
    return fields


def _in_order(names: list[str], order: str | None, path: object) -> list[str]:
    if order is None:
        return sorted(names, key=layer_order)
    try:
        return sorted(names, key=json.loads(order).index)
    except (AttributeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{path}: its metadata's `order` is not a JSON list of its tensors' names"
        ) from error


def _num_experts(text: str | None, path: object) -> dict[str, int] | None:
    if text is None:
        return None
    try:
        sizes: dict[str, int] = json.loads(text)
        if all(type(size) is int and size > 0 for size in sizes.values()):
            return sizes
    except (AttributeError, ValueError):
        pass
    raise InvalidArgumentError(
        f"{path}: its metadata's `num_experts` is not a JSON object of positive integers"
    )
