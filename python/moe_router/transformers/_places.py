"""Where a module sits in a transformers model, whatever has been wrapped around either."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from moe_router._layer_log import LAYER_NUMBER
from moe_router._torch import private

# What torch.compile, checkpoint_wrapper, FSDP, DDP and PEFT put into a module's path.
_WRAPPER = re.compile(
    rf"\.({'|'.join(private.WRAPPED_MODULES)}|module"
    r"|base_model\.model|base_layer|original_module|modules_to_save\.[^.]+)(?![^.])"
)


@dataclass(frozen=True)
class Place:
    name: str
    """The module's name in the bare model."""
    module: nn.Module
    around: tuple[nn.Module, ...]
    """The modules that enclose it, innermost first, without its own wrappers."""

    @property
    def owner(self) -> PreTrainedModel | None:
        """The innermost model around it, such as the text model of a multimodal one."""
        return next((each for each in self.around if isinstance(each, PreTrainedModel)), None)

    @property
    def layer(self) -> int | None:
        numbers = LAYER_NUMBER.findall(self.name)
        return int(numbers[-1]) if numbers else None


def find(model: nn.Module, wanted: Callable[[nn.Module], object]) -> list[Place]:
    """Names start at the transformers model, or at `model` if that holds several."""
    models = outermost_models(model)
    start = len(next(iter(models))) if len(models) == 1 else 0
    places = []
    for path, module in model.named_modules():
        if wanted(module):
            name = unwrapped(path[start:].lstrip("."))
            places.append(Place(name, module, tuple(_around(model, path))))
    return places


def _around(model: nn.Module, path: str) -> Iterator[nn.Module]:
    name = unwrapped(path)
    while path:
        path = path.rpartition(".")[0]
        if unwrapped(path).removesuffix(".modules_to_save") != name:
            yield model.get_submodule(path)


def outermost_models(model: nn.Module) -> dict[str, PreTrainedModel]:
    """By their paths. Wrappers pass attributes through, so only the class tells."""
    if isinstance(model, PreTrainedModel):
        return {"": model}
    return {
        f"{name}.{path}".rstrip("."): found
        for name, child in model.named_children()
        for path, found in outermost_models(child).items()
    }


def unwrapped(path: str) -> str:
    return _WRAPPER.sub("", f".{path}")[1:]


def stack_of(name: str) -> str:
    """What the same module of every layer has in common, such as "model.layers.*.mlp.gate"."""
    return LAYER_NUMBER.sub("*", name)


def layer_order(name: str) -> list[int | str]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
