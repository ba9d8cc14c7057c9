"""Imports a module of ours once another package's is imported, and never imports that one."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType


def import_after(theirs: str, ours: str) -> None:
    if sys.modules.get(theirs) is None:
        sys.meta_path.insert(0, _Watcher(theirs, ours))
    else:
        _import(ours)


def _import(ours: str) -> None:
    try:
        importlib.import_module(ours)
    except Exception as error:  # their import must not fail on our account
        warnings.warn(f"{ours} could not be imported: {error!r}", RuntimeWarning, stacklevel=2)


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, theirs: str, ours: str) -> None:
        self._theirs, self._ours = theirs, ours
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != self._theirs or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        # Not sooner: libraries also look for a module without importing it.
        def execute_and_import(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == fullname and self in sys.meta_path:
                sys.meta_path.remove(self)
                _import(self._ours)

        loader.exec_module = execute_and_import  # type: ignore[method-assign]
        return spec
