"""One Mixture-of-Experts router for every device, on NumPy arrays and torch tensors."""

import importlib
from types import ModuleType

from moe_router import _exit, _imports, _native
from moe_router._config import backends
from moe_router._errors import (
    InvalidArgumentError,
    RouterError,
    UnavailableError,
    UnsupportedError,
)
from moe_router._gate import Gate
from moe_router._grouped_topk import grouped_topk
from moe_router._plan import Plan
from moe_router._projection import Projection
from moe_router._router import Router

__all__ = [
    "Gate",
    "InvalidArgumentError",
    "Plan",
    "Projection",
    "Router",
    "RouterError",
    "UnavailableError",
    "UnsupportedError",
    "__version__",
    "backends",
    "grouped_topk",
]
__version__: str = _native.version()


def __getattr__(name: str) -> ModuleType:
    # On first use, since it imports torch.
    if name == "transformers":
        return importlib.import_module("moe_router.transformers")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_exit.register()
# A saved graph names its operators, so they must exist before any router does.
_imports.import_after("torch", "moe_router._torch.operators")
