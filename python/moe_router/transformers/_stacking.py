"""From a checkpoint's quantized weights to the projections of each experts module."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading

from moe_router import InvalidArgumentError, Projection, UnsupportedError
from moe_router.transformers._formats import Quantized

_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)\.weight")
_STACKING = {"MergeModulelist", "Concatenate"}
_KNOWN_CONVERSIONS = {*_STACKING, "Interleave", "Transpose"}


@dataclass
class Layer:
    """The quantized weights of one experts module."""

    module: Any
    # By "gate_proj", "up_proj", "down_proj" or "gate_up_proj", and then by expert: None is all.
    weights: dict[str, dict[int | None, Quantized]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    conversions: set[str] = field(default_factory=set)

    def all_weights(self) -> list[Quantized]:
        return [each for by_expert in self.weights.values() for each in by_expert.values()]

    def read(self) -> dict[str, Projection]:
        """Without the biases. Raises UnsupportedError for what can only be expanded."""
        if unknown := self.conversions - _KNOWN_CONVERSIONS:
            raise UnsupportedError(f"transformers converts them by {', '.join(sorted(unknown))}")
        count = len(self.module.down_proj)
        read = {name: _stacked(name, each, count) for name, each in self.weights.items()}
        if "gate_up_proj" in read:
            concatenated = getattr(self.module, "is_concatenated", True)
            interleaved = "Interleave" in self.conversions or not concatenated
            read["gate_proj"], read["up_proj"] = _split(read.pop("gate_up_proj"), interleaved)
        wanted = self._shapes()
        if read.keys() != wanted.keys():
            raise UnsupportedError(f"only their {', '.join(sorted(read))} is quantized")
        for name, projection in read.items():
            *found, columns = projection.weight.shape
            found.append(columns * (2 if projection.packed else 1))
            if found != wanted[name]:
                raise InvalidArgumentError(
                    f"the {name} of {self.all_weights()[0].name!r} and its layer is {found}, and "
                    f"the config wants {wanted[name]}"
                )
        return {name: read[name] for name in wanted}

    def _shapes(self) -> dict[str, list[int]]:
        down = self.module.down_proj
        count, hidden, width = (down.mT if _is_transposed(self.module) else down).shape
        names = ["gate_proj", "up_proj"] if hasattr(self.module, "gate_up_proj") else ["up_proj"]
        return {name: [count, width, hidden] for name in names} | {
            "down_proj": [count, hidden, width]
        }


def sort_into_layers(
    model: Any, weights: list[Quantized], conversions: list[Any]
) -> tuple[dict[str, Layer], list[Quantized]]:
    """The layers by their modules' names, and the weights that are no experts'."""
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    state = model.state_dict()

    def rename(key: str) -> tuple[str, Any]:
        return loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)

    layers: dict[str, Layer] = {}
    dense = []
    for weight in weights:
        target, pattern = rename(weight.name)
        converter = next((each for each in converters if pattern in each.source_patterns), None)
        one_expert = _ONE_EXPERT.fullmatch(weight.name)
        path, _, name = target.rpartition(".")
        if target not in state and one_expert:  # Llama 4's, which transformers does not stack
            target, name = rename(f"{one_expert[1]}.down_proj")[0], one_expert[3]
            path = target.rpartition(".")[0]
        if target not in state or not _has_stacks(module := model.get_submodule(path)):
            dense.append(weight)
            continue
        layer = layers.setdefault(path, Layer(module))
        if converter is not None:
            layer.conversions |= {type(each).__name__ for each in converter.operations}
            if len(converter.source_patterns) == 2:
                name = ("gate_proj", "up_proj")[converter.source_patterns.index(pattern)]
        if weight.is_stack:
            is_transposed = _is_stored_transposed(weight, state[target], module, converter)
            layer.weights[name][None] = replace(weight, is_transposed=is_transposed)
        else:
            layer.weights[name][int(re.findall(r"\.(\d+)\.", weight.name)[-1])] = weight
    return layers, dense


def halves(tensor: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """The gate's and the up projection's output features, as views."""
    return (tensor[:, ::2], tensor[:, 1::2]) if interleaved else tensor.chunk(2, 1)


def _has_stacks(module: Any) -> bool:
    return getattr(getattr(module, "down_proj", None), "ndim", 0) == 3


def _is_transposed(module: Any) -> bool:
    return bool(getattr(module, "is_transposed", True))  # Llama 4's is, and does not say


def _is_stored_transposed(weight: Quantized, wanted: Tensor, module: Any, converter: Any) -> bool:
    for operation in getattr(converter, "operations", ()):
        if isinstance(operation, loading.Transpose):
            is_skipped = operation.check_dims and weight.shape[1] == wanted.shape[1]
            return _is_transposed(module) == is_skipped
    return _is_transposed(module)


def _stacked(name: str, weights: dict[int | None, Quantized], count: int) -> Projection:
    """A stack stays mapped from its file. One matrix for each expert is copied once, packed."""
    if None in weights:
        return weights[None].read()
    if missing := sorted(set(range(count)) ^ weights.keys(), key=str):
        first = next(iter(weights.values())).name
        raise UnsupportedError(f"beside {first!r}, expert {missing[0]} has no quantized {name}")
    each = [weights[expert].read() for expert in range(count)]
    if len({_format(one) for one in each}) > 1:
        raise UnsupportedError(f"their {name} has several formats")
    stacks: dict[str, Any] = {
        part: torch.cat([getattr(one, part) for one in each])
        for part in ("weight", "scales", "multiplier")
        if getattr(each[0], part) is not None
    }
    return each[0]._replace(**stacks)


def _format(one: Projection) -> tuple[Any, ...]:
    tensors = (one.weight.dtype, one.weight.shape, one.scales.dtype, one.multiplier is None)
    return (*tensors, one.block, one.packed)


def _split(fused: Projection, interleaved: bool) -> tuple[Projection, Projection]:
    (n, k), scales, outputs = fused.block or (1, 1), fused.scales, fused.weight.shape[1]
    if n > 1 and (interleaved or outputs // 2 % n):  # a block has rows of both
        n, scales = 1, scales[:, torch.arange(outputs) // n]
    gate, up = zip(halves(fused.weight, interleaved), halves(scales, interleaved), strict=True)
    return (
        fused._replace(weight=gate[0], scales=gate[1], block=(n, k)),
        fused._replace(weight=up[0], scales=up[1], block=(n, k)),
    )
