"""Runs compiled code eagerly on one thread. `torch.compiler.set_stance` would on all of them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from moe_router._torch import private

_lock = threading.Lock()


class _StanceByThread:
    """Stands in for the compiler's stance, which every other thread still gets."""

    def __init__(self, stance: Any) -> None:
        self.of_other_threads = stance
        self.eager_threads: list[int] = []

    @property
    def stance(self) -> Any:
        is_eager = threading.get_ident() in self.eager_threads
        return "force_eager" if is_eager else self.of_other_threads.stance

    def __getattr__(self, name: str) -> Any:
        return getattr(self.of_other_threads, name)


@contextmanager
def eager_on_this_thread() -> Iterator[None]:
    """Such blocks may overlap and end in any order."""
    thread = threading.get_ident()
    with _lock:
        if not isinstance(stance := private.compiler_stance(), _StanceByThread):
            private.set_compiler_stance(stance := _StanceByThread(stance))
        stance.eager_threads.append(thread)
    try:
        yield
    finally:
        with _lock:
            stance.eager_threads.remove(thread)
            if not stance.eager_threads and private.compiler_stance() is stance:
                private.set_compiler_stance(stance.of_other_threads)
