"""The adapters for serving engines.

For each engine, `_release` holds the names that we use and what differs between its releases,
`_rules` turns a layer's flags into routing settings, and `_hooks` puts us into the engine.
"""

import importlib
import json
import os
from typing import Any

from moe_router import _config
from moe_router._errors import InvalidArgumentError, RouterError, UnavailableError

VARIABLE = "MOE_ROUTER_CONFIG"

_started: set[str] = set()


def start(engine: str) -> None:
    value = os.environ.get(VARIABLE)
    if not value or engine in _started:
        return
    config = read_config(value)
    importlib.import_module(f"{__name__}.{engine}_hooks").install(config)
    _started.add(engine)


def read_config(value: str) -> dict[str, Any]:
    """Checks all that needs no device: the engine's front end must not open one."""
    try:
        config = {} if value == "auto" else _read_file(value)
        _check_backend_names(config)
    except RouterError as error:
        raise type(error)(
            f"{VARIABLE}={value}: {error}. It takes `auto`, or a YAML file without `routing:` "
            "and `model:`, since the engine gives each layer's routing settings"
        ) from None
    return config


def _read_file(path: str) -> dict[str, Any]:
    described = json.loads(_config.load(path, {}).describe())
    config: dict[str, Any] = described["config"]
    if described["model"] is not None:
        raise InvalidArgumentError("the config names a model")
    if "routing" in config:
        raise InvalidArgumentError("the config has routing settings")
    if ":" in config.get("device", ""):
        kind = config["device"].partition(":")[0]
        raise InvalidArgumentError(
            f"device is {config['device']}, wanted {kind}: the engine gives each worker its own"
        )
    return config


def _check_backend_names(config: dict[str, Any]) -> None:
    stated = config.get("backend", "auto")
    wanted = [stated] if isinstance(stated, str) else stated
    found = [backend["name"] for backend in _config.backends(config)]
    if not any(
        name in ("auto", *found) or ("/" in name and os.path.isfile(name)) for name in wanted
    ):
        raise UnavailableError(
            f"backend {', '.join(wanted)} is not installed; there are {', '.join(found) or 'none'}"
        )
