"""Wraps the calls of a module for a while. Unlike a hook, the wrapper is in no copy or pickle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from moe_router._torch import private

Wrapper = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes what makes the call, and the call's arguments."""


class _Wrapped:
    def __init__(self, module: nn.Module) -> None:
        self.replaced = vars(module).get(private.MODULE_CALL_OVERRIDE)
        self.wrappers: list[Wrapper] = []
        self._call = self.replaced or private.module_call(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._call, *args, **kwargs)
        for wrapper in self.wrappers:
            call = partial(wrapper, call, args, kwargs)
        return call()

    def __reduce__(self) -> tuple[Any, ...]:
        """torch.compile's wrapper module, unlike the others, would copy this."""
        return type(None), ()


def is_wrapped(module: nn.Module) -> bool:
    """`module.compile()` displaces the wrappers."""
    return isinstance(vars(module).get(private.MODULE_CALL_OVERRIDE), _Wrapped)


@contextmanager
def wrapping(module: nn.Module, wrapper: Wrapper) -> Iterator[None]:
    attributes, slot = vars(module), private.MODULE_CALL_OVERRIDE
    if not is_wrapped(module):
        attributes[slot] = _Wrapped(module)
    wrapped: _Wrapped = attributes[slot]
    wrapped.wrappers.append(wrapper)
    try:
        yield
    finally:
        wrapped.wrappers.remove(wrapper)
        if not wrapped.wrappers and attributes.get(slot) is wrapped:
            del attributes[slot]
            if wrapped.replaced is not None:
                attributes[slot] = wrapped.replaced
