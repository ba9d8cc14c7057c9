"""Wrapping an engine's functions, and refusing a release that lacks them."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from moe_router._errors import UnsupportedError


def require(target: str, parameters: Iterable[str] = ()) -> Any:
    """Gives the function or class at "module:name", if it takes all of these parameters."""
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise _unsupported(target, f"cannot be imported ({error})") from error
    missing = [name for name in parameters if name not in inspect.signature(found).parameters]
    if missing:
        raise _unsupported(target, f"has no parameter {', '.join(missing)}")
    return found


def hook(target: str, around: Callable[..., Any], parameters: Iterable[str] = ()) -> None:
    """Makes every call of the target go to around(original, ...)."""
    original = require(target, parameters)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, hooked)
    # `from module import name` has left copies of the original.
    for importer in list(sys.modules.values()):
        if isinstance(importer, ModuleType) and vars(importer).get(name) is original:
            setattr(importer, name, hooked)


def new_parameters(function: Callable[..., Any], known: Iterable[str]) -> dict[str, Any]:
    """The parameters that a later release has added, with their defaults."""
    parameters = inspect.signature(function).parameters
    return {name: parameters[name].default for name in sorted(parameters.keys() - set(known))}


def is_set(value: object, default: object) -> bool:
    plain = isinstance(value, int | float | str)  # `==` on a tensor gives no truth value
    return value is not default and not (plain and value == default)


def _unsupported(target: str, problem: str) -> UnsupportedError:
    engine = target.partition(".")[0]
    return UnsupportedError(
        f"{target} {problem}, so moe_router cannot route for this release of {engine}. "
        f"docs/{engine}.md names the releases tried. Unset MOE_ROUTER_CONFIG to run without it"
    )
