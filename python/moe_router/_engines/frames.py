"""Keeps a model's step clear of the end of CPython's frame stack.

From 3.11 that stack grows by chunks of 16 KiB, and a chunk is unmapped as soon as it is empty. So a
call that happens to straddle two chunks maps and faults a page each time, which cost vLLM up to a
fifth of a decode step. Which calls do depends on the frames below, and our hooks and compiled code
change those.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from moe_router._engines.hooking import hook


def with_room(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return step(*args, **kwargs)


# A frame just above 128 KiB gets a chunk of 256 KiB, whose other half then holds the step's frames.
with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 14)


@functools.cache
def install(step: str) -> None:
    """Call it as a model loads: the module that will run the model is imported by then."""
    if step.partition(":")[0] in sys.modules:
        hook(step, with_room, feature="room for a step's Python frames")
