"""Whether we may stand in for a router as it is now, and what to watch for a change."""

from __future__ import annotations

from types import MethodType
from typing import Any

from torch import nn

from moe_router.transformers import _stock
from moe_router.transformers._calls import AnySite
from moe_router.transformers._kinds import kind_name

_LINEAR_FORWARD = nn.Linear.forward
_MISSING = "(missing)"


def follow(module: nn.Module, path: str) -> Any:
    """operator.attrgetter, as the compiler can trace it."""
    found: Any = module
    for name in path.split("."):
        found = found.__func__ if isinstance(found, MethodType) else getattr(found, name, _MISSING)
    return found


def watched_paths(site: AnySite) -> tuple[str, ...]:
    """From the module to all that its class's method depends on and we don't read at each call."""
    module, kind = site.module, site.kind
    paths = [f"__class__.{kind.method}"]
    if _stock.is_stock(site.original):
        paths += _stock.settings_read(module, kind.method)
    if kind.skips:
        paths.append(f"{kind.skips}.__class__.forward")
    return tuple(paths)


def foreign_code(site: AnySite) -> str | None:
    """Code that is not transformers' may differ where no trial looks, as in training mode."""
    module, kind = site.module, site.kind
    if site.is_replaced or not _stock.is_stock(site.original) or kind_name(module) is None:
        return f"something else has replaced its {kind.method}"
    for name in _stock.names_read(module, kind.method):
        is_helper = name != kind.method and _stock.is_own_method(module, name)
        if is_helper and not _stock.is_stock(getattr(module, name)):
            return f"something else has replaced its {name}"
    if kind.skips and not _stock.is_stock(follow(module, f"{kind.skips}.__class__.forward")):
        return f"something else has replaced its {kind.skips}"
    return None


def skipped_hooks(site: AnySite) -> str | None:
    skipped = site.kind.skips
    child = getattr(site.module, skipped) if skipped else None
    if child is not None and _stock.is_intercepted(child) and not _stock.is_only_placed(child):
        return f"its {skipped} has hooks or a forward of its own"
    return None


def gate_objection(site: AnySite) -> str | None:
    """Why the exact gate can't read the module's weight, if there is a reason."""
    gate = site.kind.gate
    if isinstance(gate, str):
        return gate
    holder = gate.holder(site.module)
    if holder is not site.module:
        # We read its weight and never call it, which would skip whatever else it does.
        own = type(holder)
        if own.forward is not _LINEAR_FORWARD and not _stock.is_library_class(own):
            return f"it is a {own.__module__}.{own.__qualname__}, and not a plain Linear"
        if _stock.is_intercepted(holder):
            return "it has hooks or a forward of its own"
    if not _stock.is_plain(holder.weight):
        return "its weight is quantized, or is not f32, bf16 or f16"
    return None
