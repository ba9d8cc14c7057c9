"""The experts that a model's routers picked, with the tokens that they picked them for."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moe_router import InvalidArgumentError
from moe_router.transformers import _from_engine, _routes_file
from moe_router.transformers._ids import (
    NO_ROUTE,
    NO_TOKEN,
    as_mask,
    as_tensor,
    checked,
    router_name,
)
from moe_router.transformers._load import ExpertLoad, count_ids
from moe_router.transformers._places import layer_order
from moe_router.transformers._tracks import text_tracks

_MOST_EXPERTS = 4096  # as for a Router
_UNKNOWN_LAYOUT = 2  # in the mask's column of `to_tensor`


@dataclass(eq=False)
class Routes:
    """The experts that a model's routers picked. NumPy arrays and any integer type serve too."""

    ids: dict[str, Tensor] = field(default_factory=dict)
    """By the router module's name: batch, position, k. A row of -1 has no route."""
    token_ids: Tensor | None = None
    """Batch, position, and -1 where unknown. `replay` refuses other tokens."""
    attention_mask: Tensor | None = None
    """Batch, position, and 0 for padding. `replay` refuses another layout."""
    num_experts: dict[str, int] | None = None
    """By router, so that the load can name the unused experts."""

    @classmethod
    def from_engine(
        cls,
        model: nn.Module,
        arrays: Iterable[Any],
        attention_mask: Any = None,
        packed: bool = False,
        *,
        token_ids: Any = None,
    ) -> Routes:
        """Takes SGLang's or vLLM's `routed_experts` of each sequence: [tokens, all layers, k].

        Row j belongs to the sequence's j-th unmasked position, and the last may have no row.
        `token_ids` holds each sequence's prompt and output, or is the padded batch of the mask.
        Without a mask the sequences are padded on the right, and without token ids too each is one
        longer than its array. With `packed` they are joined in one batch row, without any padding.
        """
        return cls(*_from_engine.laid_out(model, arrays, attention_mask, token_ids, packed))

    def __len__(self) -> int:
        """The number of sequences."""
        tensors = [*self._ids().values(), *self._tokens()]
        if len(sizes := {len(each) for each in tensors if each is not None}) > 1:
            raise InvalidArgumentError(
                f"a micro-batch needs one batch size, and these routes hold {sorted(sizes)}"
            )
        return sizes.pop() if sizes else 0

    def __bool__(self) -> bool:
        return bool(self.ids)

    def __getitem__(self, index: Any) -> Routes:
        """routes[a:b] is a micro-batch, routes[order] a shuffle, and routes[:, :n] a prefix."""
        sequences, *positions = index if isinstance(index, tuple) else (index,)
        if len(positions) > 1 or not all(isinstance(each, slice) for each in positions):
            raise TypeError(f"routes take sequences and a slice of positions, not {index!r}")
        sequences = sequences.tolist() if isinstance(sequences, Tensor) else sequences
        chosen = np.arange(len(self))[sequences].reshape(-1)
        is_view = isinstance(sequences, slice) and (sequences.step or 1) > 0
        rows = sequences if is_view else chosen.tolist()
        return self._map(lambda tensor: tensor[(rows, *positions)])

    def to_tensor(self) -> Tensor:
        """One int32 tensor of batch, position, column, to travel in a trainer's batch.

        It may be shuffled, cut, and padded with -1 along its first two axes.
        """
        ids, (token_ids, mask) = self._ids(), self._tokens()
        tensors = [ids[track] for track in sorted(ids, key=layer_order)]
        shapes = {tuple(each.shape[:2]) for each in (*tensors, mask) if each is not None}
        if not tensors or len(shapes) != 1:
            raise InvalidArgumentError(
                "one tensor needs routes of one batch size and length, and these hold "
                f"{sorted(shapes) if tensors else 'none'}"
            )
        shape, device = shapes.pop(), tensors[0].device
        token_ids = torch.full(shape, NO_TOKEN) if token_ids is None else token_ids
        mask = torch.full(shape, _UNKNOWN_LAYOUT) if mask is None else mask
        columns = [token_ids[..., None], mask[..., None], *tensors]
        return torch.cat([each.to(device, torch.int32) for each in columns], 2)

    @classmethod
    def from_tensor(cls, model: nn.Module, tensor: Any) -> Routes:
        """Undoes `to_tensor`. The patched model gives the routers' names."""
        tracks, tensor = text_tracks(model), as_tensor(tensor, "the routes in the tensor")
        widths = [1, 1, *(site.top_k for site in tracks.values())]
        if tensor.ndim != 3 or tensor.shape[2] != sum(widths):
            raise InvalidArgumentError(
                f"the tensor has shape {list(tensor.shape)}, wanted [batch, positions, "
                f"{sum(widths)}]: what to_tensor makes of this model's {len(tracks)} routers"
            )
        token_ids, mask, *ids = tensor.split(widths, 2)
        sizes = {site.name: site.router.routing["num_experts"] for site in tracks.values()}
        routes = cls(dict(zip(tracks, ids, strict=True)), num_experts=sizes)
        if not (mask == _UNKNOWN_LAYOUT).any():
            routes.token_ids, routes.attention_mask = token_ids[..., 0], mask[..., 0] == 1
        elif (mask == 1).any():
            raise InvalidArgumentError(
                "the tensor mixes routes that know their padding with bare ids, so none could be "
                "checked: give those theirs, as Routes(ids, attention_mask=mask)"
            )
        return routes

    def count_load(self, num_experts: int | None = None) -> ExpertLoad:
        """Without padding. `num_experts` is for bare ids and files of version 1, which lack it."""
        load = ExpertLoad()
        for track, ids in self._ids_without_padding().items():
            name, what = router_name(track), f"the routes of {track!r}"
            size = (self.num_experts or {}).get(name, num_experts)
            if size is None:
                raise InvalidArgumentError(f"{what} don't know their num_experts: pass it")
            if num_experts not in (None, size) or not 0 < size <= _MOST_EXPERTS:
                wanted = f"1 to {_MOST_EXPERTS}" if num_experts in (None, size) else num_experts
                raise InvalidArgumentError(f"{what} have {size} experts, wanted {wanted}")
            if ids.ndim != 3 or not ids.shape[2]:
                raise InvalidArgumentError(
                    f"{what} have shape {list(ids.shape)}, wanted [batch, positions, k]"
                )
            ids = checked(ids, size, what)
            load._add(name, count_ids(ids, ids[..., 0] != NO_ROUTE, size))
        return load

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file with one tensor per router."""
        token_ids, mask = self._tokens()
        token_tensors = {"token_ids": token_ids, "attention_mask": mask}
        _routes_file.write(path, self._ids_without_padding(), token_tensors, self.num_experts)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Routes:
        return cls(**_routes_file.read(path))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Routes:
        ids = {name: change(each) for name, each in self._ids().items()}
        token_ids, mask = (None if each is None else change(each) for each in self._tokens())
        return type(self)(ids, token_ids, mask, self.num_experts)

    def _ids(self) -> dict[str, Tensor]:
        return {name: as_tensor(ids, f"the routes of {name!r}") for name, ids in self.ids.items()}

    def _ids_without_padding(self) -> dict[str, Tensor]:
        ids, mask = self._ids(), self._tokens()[1]
        if mask is None or mask.all():
            return ids
        # Others are of a tower, or of a router that sees only some tokens.
        fitting = [name for name, each in ids.items() if each.shape[:-1] == mask.shape]
        if ids and not fitting and not any((each.long() < 0).any() for each in ids.values()):
            raise InvalidArgumentError(
                f"the routes' attention_mask has shape {list(mask.shape)}, wanted that of their "
                f"ids: {list(next(iter(ids.values())).shape[:2])}"
            )
        for name in fitting:
            signed = ids[name] if ids[name].dtype.is_signed else ids[name].long()
            ids[name] = signed.where(mask.to(signed.device)[..., None], NO_ROUTE)
        return ids

    def _tokens(self) -> tuple[Tensor | None, Tensor | None]:
        """The token ids and the mask, on the CPU. Token ids always have a mask."""
        token_ids, mask = self.token_ids, self.attention_mask
        if token_ids is not None:
            token_ids = as_tensor(token_ids, "the routes' token_ids").cpu().long()
            mask = torch.ones_like(token_ids) if mask is None else mask
        if mask is None:
            return None, None
        mask = as_mask(mask)
        if mask.ndim != 2 or (token_ids is not None and token_ids.shape != mask.shape):
            shapes = [list(each.shape) for each in (token_ids, mask) if each is not None]
            raise InvalidArgumentError(
                f"the routes' token_ids and attention_mask have the shapes {shapes}, "
                "wanted [batch, positions] for both"
            )
        return token_ids, mask
