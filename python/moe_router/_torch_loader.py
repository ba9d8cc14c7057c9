"""Registers the operators once torch is imported, before or after us, and never imports it.

A saved graph names its operators, so they must exist before any router does.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType

# The operators' module puts torch's function here, which its compiler takes as true.
is_compiling: Callable[[], bool] = bool


def register_operators_with_torch() -> None:
    if sys.modules.get("torch") is None:
        sys.meta_path.insert(0, _TorchWatcher())
    else:
        _register()


def _register() -> None:
    try:
        importlib.import_module("moe_router._torch_ops")
    except Exception as error:  # `import torch` must not fail on our account
        message = f"moe_router could not register its torch operators: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


class _TorchWatcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        # Not sooner: libraries also look for torch without importing it.
        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == fullname and self in sys.meta_path:
                sys.meta_path.remove(self)
                _register()

        loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
