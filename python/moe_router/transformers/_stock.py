"""Whether a module is still as transformers made it, so that our code may run in its place."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from moe_router._torch import private

PLAIN_CLASSES = (Tensor, nn.Parameter, private.FakeTensor)
_HOOKS = "accelerate.hooks"
_SETTING = (bool, int, float, str, type(None))


def is_library_class(kind: type) -> bool:
    """Code that ships with a model often reuses transformers' names for other behaviour."""
    return kind.__module__.startswith("transformers.models.")


def forward_class(module: nn.Module) -> type:
    """The class whose forward the module runs. FSDP and parametrizations subclass it."""
    return next(each for each in type(module).__mro__ if "forward" in vars(each))


def is_stock(function: Any) -> bool:
    """Whether transformers or torch wrote all of it. `functools.wraps` copies no globals."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    inner = getattr(function, "__wrapped__", None)
    return package in ("transformers", "torch") and (inner is None or is_stock(inner))


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call of it runs more than its class's forward."""
    return "forward" in module.__dict__ or private.has_hooks(module)


def is_only_placed(module: nn.Module) -> bool:
    """Whether all that intercepts it is accelerate's hook, which moves inputs to its weights."""
    hook = vars(module).get("_hf_hook")
    if type(hook).__name__ != "AlignDevicesHook" or getattr(hook, "offload", True):
        return False
    own = type(module).forward.__get__(module)
    is_accelerates = getattr(getattr(module.forward, "func", None), "__module__", None) == _HOOKS
    return is_accelerates and module._old_forward == own and not private.has_hooks(module)


def names_read(module: nn.Module, method: str) -> Iterator[str]:
    """The names in a method of the module's class, and in the methods that it calls."""
    for name in inspect.unwrap(getattr(type(module), method)).__code__.co_names:
        yield name
        if name != method and is_own_method(module, name):
            yield from names_read(module, name)


def is_own_method(module: nn.Module, name: str) -> bool:
    return inspect.isfunction(getattr(type(module), name, None)) and not hasattr(nn.Module, name)


def settings_read(module: nn.Module, method: str) -> list[str]:
    """The paths from the module to the plain values and the methods that a method depends on."""
    names = dict.fromkeys(names_read(module, method))
    names.pop("training", None)
    paths = [name for name in names if isinstance(vars(module).get(name, ()), _SETTING)]
    paths += [f"{name}.__func__" for name in names if is_own_method(module, name)]
    if "config" in names:
        config = module.config
        paths += [f"config.{x}" for x in names if isinstance(getattr(config, x, ()), _SETTING)]
    return paths


def is_flattened(weight: Tensor) -> bool:
    """Whether FSDP 1 has taken its shape away."""
    return hasattr(weight, private.FLATTENED)


def is_elsewhere(weight: Tensor) -> bool:
    """Whether it is offloaded, or sharded as a DTensor, by FSDP or by DeepSpeed's ZeRO-3."""
    marks = ("device_mesh", "ds_id")
    return weight.is_meta or is_flattened(weight) or any(hasattr(weight, mark) for mark in marks)


def is_plain(weight: Any) -> bool:
    """Whether it is an f32, bf16 or f16 tensor, and not a quantizer's stand-in for one."""
    return (
        (type(weight) in PLAIN_CLASSES or hasattr(weight, "device_mesh"))
        and weight.dtype.is_floating_point
        and weight.dtype.itemsize in (2, 4)
    )
