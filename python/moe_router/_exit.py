"""Keeps a daemon thread that routes from aborting the process as it exits."""

import atexit

from moe_router import _native


class _AfterExitFunctions:
    """Python frees the exit functions once all have run, and some may still need other threads."""

    def __init__(self) -> None:
        self._exiting = False

    def __call__(self) -> None:
        self._exiting = True

    def __del__(self) -> None:
        if self._exiting:
            _native.pause_other_threads()


def register() -> None:
    atexit.register(_AfterExitFunctions())
