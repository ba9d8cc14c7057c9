"""Opening native routers. Equal settings on one device share a router, and so its gates."""

import functools
import importlib.util
import json
import os
import sys
import weakref
from typing import Any

from moe_router import _config, _native
from moe_router._errors import InvalidArgumentError, UnavailableError

_routers: weakref.WeakValueDictionary[tuple[object, ...], _native.Router] = (
    weakref.WeakValueDictionary()
)


def settings_of(resolved: dict[str, Any]) -> str:
    """A resolved config as the text that operators take and caches are keyed by."""
    # A stated `exact_gate: false` makes the same router as none.
    keys = {key: value for key, value in resolved.items() if key != "exact_gate" or value}
    return json.dumps(keys, separators=(",", ":"), ensure_ascii=False)


def parse(settings: str) -> _native.Config:
    return _native.Config().parse(settings, "settings")


def open_router(settings: str, index: int | None = None) -> _native.Router:
    """`index` picks the GPU if the settings name none."""
    resolved = json.loads(settings)
    implied = "cuda" if resolved.get("backend") == ["cuda"] else "cpu"
    device, arrays = _find_device(resolved.get("device", implied), index)
    key = (settings, device, os.environ.get(_config.PLUGIN_PATH), _config.plugin_folders())
    router = _routers.get(key)
    if router is not None:
        return router
    config = _config.add_plugin_folders(parse(settings))
    on_device = None if isinstance(arrays, str) else arrays
    if on_device is not None:
        config.parse(json.dumps({"device": device}), "device")
    router = _native.Router(config, functools.partial(_find_arrays, device, on_device), on_device)
    chosen = json.loads(router.describe())["device"]
    if "device" not in resolved and chosen != device:
        # The backend's name implied a device, so it must be opened again with torch's stream.
        return open_router(settings_of({**resolved, "device": chosen}), index)
    if on_device is None and not router.has_host_memory():
        raise UnavailableError(f"Python can't reach the memory of {chosen}: {arrays}")
    if chosen == "cpu":
        router.borrow_threads(resolved.get("threads", sys.maxsize))
    return _routers.setdefault(key, router)


@functools.cache
def router_of_graphs(settings: str, index: int | None) -> _native.Router:
    """Kept for good, since a captured graph may run its kernels at any time."""
    return open_router(settings, index)


def find_open(settings: str) -> _native.Router | None:
    """A router with these settings, if one is open anyway."""
    return next((router for key, router in list(_routers.items()) if key[0] == settings), None)


def _find_device(device: str, index: int | None) -> tuple[str, _native.Arrays | str]:
    """The device with its index, and torch's tensors on it or the reason why there are none."""
    kind, _, number = device.partition(":")
    if kind == "cpu":
        return device, "a backend for the CPU must set MOER_INFO_HOST_MEMORY"
    if not (sys.modules.get("torch") or importlib.util.find_spec("torch")):
        return device, "that takes torch, which is not installed"
    from moe_router._torch import arrays

    found = arrays.find_device(kind, int(number) if number else index)
    return (device, found) if isinstance(found, str) else (str(found), arrays.on_device(found))


def _find_arrays(
    device: str, on_device: _native.Arrays | None, array: object, name: str
) -> _native.Arrays:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(array, torch.Tensor):
        from moe_router._torch import arrays

        return arrays.on_cpu() if on_device is None else on_device
    if numpy is not None and isinstance(array, numpy.ndarray):
        if on_device is None:
            return _native.numpy_arrays()
        raise InvalidArgumentError(f"{name} is a NumPy array, wanted a torch tensor on {device}")
    raise TypeError(
        f"{name} is of type {type(array).__name__}, wanted a NumPy array or a torch tensor"
    )
