"""Finding and wrapping an engine's functions, in a release that may lack some of them."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from moe_router._errors import UnsupportedError

# Each feature that is off, with the name that the engine lacks.
features_off: dict[str, str] = {}


def require(target: str, parameters: Iterable[str] = ()) -> Any:
    """Gives "module:name", if it takes these parameters. Without it we cannot route at all."""
    try:
        return _resolve(target, parameters)
    except LookupError as problem:
        engine = target.partition(".")[0]
        raise UnsupportedError(
            f"{problem}, so moe_router cannot route for this release of {engine}. "
            f"docs/{engine}.md names the releases tried. Unset MOE_ROUTER_CONFIG to run without it"
        ) from problem


def optional(feature: str, *targets: str, parameters: Iterable[str] = ()) -> Any:
    """Gives the first of the targets that exists, or else None, and turns the feature off."""
    problems = []
    for target in targets:
        try:
            return _resolve(target, parameters)
        except LookupError as problem:
            problems.append(str(problem))
    features_off.setdefault(feature, problems[0])
    return None


def hook(
    target: str, around: Callable[..., Any], parameters: Iterable[str] = (), *, feature: str = ""
) -> bool:
    """Makes every call of the target go to around(original, ...), and says whether it does.

    A target that only a `feature` needs may be missing.
    """
    original = (
        optional(feature, target, parameters=parameters) if feature else require(target, parameters)
    )
    if original is None:
        return False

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
    return True


def new_parameters(function: Callable[..., Any], known: Iterable[str]) -> dict[str, Any]:
    """The parameters that a later release has added, with their defaults."""
    parameters = inspect.signature(function).parameters
    return {name: parameters[name].default for name in sorted(parameters.keys() - set(known))}


def is_set(value: object, default: object) -> bool:
    plain = isinstance(value, int | float | str)  # `==` on a tensor gives no truth value
    return value is not default and not (plain and value == default)


def unknown_flags(names: Iterable[str]) -> str:
    """Why a layer or a call that sets these stays with the engine."""
    return f"it sets {', '.join(names)}, which this release of moe_router does not know"


def _resolve(target: str, parameters: Iterable[str]) -> Any:
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:  # importing a GPU's kernels without one fails in many ways
        raise LookupError(f"{target} cannot be imported ({error})") from error
    missing = [name for name in parameters if name not in inspect.signature(found).parameters]
    if missing:
        raise LookupError(f"{target} has no parameter {', '.join(missing)}")
    return found
