"""The arguments of the operators, which carry every name as text."""

import dataclasses
import functools
import json
import urllib.parse
from collections.abc import Sequence
from typing import Any

import torch

from moe_router import _native, _open


@dataclasses.dataclass(frozen=True)
class Call:
    """All of a call but its tensors."""

    operation: str
    settings: str
    inputs: tuple[str, ...]
    options: dict[str, Any]
    outputs: tuple[str, ...]

    def name_inputs(self, tensors: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.inputs, tensors, strict=True))

    def name_outputs(self, tensors: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.outputs, tensors, strict=True))

    def is_counts(self, output: str) -> bool:
        return _native.TENSORS[self.operation][output] == "counts"

    def allowing(self, *uses: str) -> "Call":
        """The same call on a router whose `uses` also lists these."""
        return dataclasses.replace(self, settings=_allowing(self.settings, uses))

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = self.name_inputs(tensors)
        arguments = pack(self.operation, self.settings, inputs, self.options, self.outputs)
        return list(torch.ops.moe_router.call.default(*arguments))


def pack(
    operation: str,
    settings: str,
    inputs: dict[str, Any],
    options: dict[str, Any],
    outputs: Sequence[str],
) -> tuple[Any, ...]:
    """The arguments of torch.ops.moe_router.call. The compiler traces this function."""
    integers, others = {}, []
    for name, value in options.items():
        if isinstance(value, (int, torch.SymInt)):
            integers[name] = value
        else:
            # The compiler may have made a float symbolic. A dict's key is always a constant.
            others.append(f"{name}={next(iter({value: None}))}")
    return (
        operation,
        settings,
        ",".join(list(inputs)),
        list(inputs.values()),
        ",".join([*integers, *others]),
        list(integers.values()),
        ",".join(outputs),
    )


def unpack(
    operation: str,
    settings: str,
    input_names: str,
    inputs: list[Any],
    option_names: str,
    options: list[int],
    output_names: str,
) -> tuple[Call, list[Any]]:
    if settings.startswith("%"):  # as the lowering for cpp_wrapper leaves it
        settings = urllib.parse.unquote(settings)
    names = _split(option_names)
    named_options: dict[str, Any] = dict(zip(names[: len(options)], options, strict=True))
    for name, _, text in (other.partition("=") for other in names[len(options) :]):
        try:
            named_options[name] = float(text)
        except ValueError:
            named_options[name] = text
    call = Call(operation, settings, _split(input_names), named_options, _split(output_names))
    return call, inputs


@functools.cache
def _allowing(settings: str, uses: tuple[str, ...]) -> str:
    config = json.loads(settings)
    if "uses" not in config or set(uses) <= set(config["uses"]):
        return settings
    return _open.settings_of({**config, "uses": sorted({*config["uses"], *uses})})


def _split(names: str) -> tuple[str, ...]:
    return tuple(names.split(",")) if names else ()
