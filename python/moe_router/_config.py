"""From what a caller writes to the host's config."""

import functools
import json
import os
import sys
from collections.abc import Mapping
from importlib import metadata
from types import ModuleType
from typing import Any, TypeAlias

from moe_router import _native
from moe_router._errors import InvalidArgumentError, UnavailableError

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None

PLUGIN_PATH = "MOE_ROUTER_PLUGIN_PATH"
_ENTRY_POINT_GROUP = "moe_router.backends"


def load(config: ConfigSource, overrides: Mapping[str, Any]) -> _native.Config:
    """Reads a config and checks each key, opening no plugin. It needs no routing settings."""
    loaded = _native.Config()
    if isinstance(config, Mapping):
        _apply(loaded, {"model": config} if "model_type" in config else config, "config")
    elif isinstance(config, str | os.PathLike):
        loaded.load(os.path.expanduser(config))
    elif config is not None:
        raise TypeError(f"config is of type {type(config).__name__}, wanted a path or a dict")
    given = {key: value for key, value in overrides.items() if value is not None}
    _apply(loaded, given, "keyword arguments")
    return loaded


def backends(
    config: ConfigSource = None, *, probe: bool = False, **overrides: Any
) -> list[dict[str, Any]]:
    """Lists the plugins on the search path. Only `probe` opens them, to say which can run."""
    loaded = add_plugin_folders(load(config, overrides))
    listed: list[dict[str, Any]] = json.loads(loaded.list_backends(bool(probe)))
    return listed


def add_plugin_folders(config: _native.Config) -> _native.Config:
    for folder in plugin_folders():
        config.add_plugin_dir(folder)
    return config


def plugin_folders() -> tuple[str, ...]:
    """The folders that installed packages add through their entry points."""
    return _plugin_folders(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _plugin_folders(_import_path: tuple[str, ...]) -> tuple[str, ...]:
    entries = sorted(metadata.entry_points(group=_ENTRY_POINT_GROUP), key=lambda entry: entry.name)
    return tuple(_folder_of(entry) for entry in entries)


def _folder_of(entry: metadata.EntryPoint) -> str:
    try:
        target = entry.load()
        if isinstance(target, ModuleType):
            target = next(iter(target.__path__))
        return os.path.abspath(os.fsdecode(target() if callable(target) else target))
    except Exception as error:
        raise UnavailableError(
            f"the {_ENTRY_POINT_GROUP} entry point {entry.name} = {entry.value} gives no folder "
            f"({error!r}); wanted a package, a path, or a function that returns a path"
        ) from error


def _apply(config: _native.Config, settings: Mapping[str, Any], origin: str) -> None:
    rest = dict(settings)
    model = rest.get("model")
    if isinstance(model, Mapping) or hasattr(model, "to_dict"):
        # A model's config holds all sorts of objects under keys that routing never reads.
        text = json.dumps(rest.pop("model"), default=_plain_or_text)
        config.parse_model(text, f"{origin}: model")
    if rest:
        # JSON is YAML, but for its surrogate pairs.
        config.parse(json.dumps(rest, default=_plain, ensure_ascii=False), origin)


def _plain(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    for method in ("to_dict", "tolist"):  # transformers' configs; NumPy's and torch's numbers
        if hasattr(value, method):
            return getattr(value, method)()
    if type(value).__name__ == "device":
        return str(value)
    raise InvalidArgumentError(
        f"a setting is {value!r}, wanted a string, number, boolean, path, list or dict"
    )


def _plain_or_text(value: object) -> object:
    try:
        return _plain(value)
    except InvalidArgumentError:
        return str(value)
