"""Opening native routers. Equal settings on one device share a router, and so its gates."""

import functools
import importlib.util
import json
import os
import sys
import weakref
from typing import Any

from moe_router import _config, _native
from moe_router._errors import InvalidArgumentError, UnsupportedError

_TORCH_GPUS = ("cuda", "xpu")

_routers: weakref.WeakValueDictionary[tuple[object, ...], _native.Router] = (
    weakref.WeakValueDictionary()
)


def settings_of(resolved: dict[str, Any]) -> str:
    """A resolved config as the text that operators take and caches are keyed by."""
    return json.dumps(resolved, separators=(",", ":"), ensure_ascii=False)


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
    if arrays is not None:
        config.parse(json.dumps({"device": device}), "device")
    find_arrays = functools.partial(_find_arrays, device, arrays)
    router = _native.Router(config, find_arrays, arrays)
    chosen = json.loads(router.describe())["device"]
    if "device" not in resolved and chosen != device:
        # The backend's name implied a device, so it must be opened again with torch's stream.
        return open_router(settings_of({**resolved, "device": chosen}), index)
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


def _find_device(device: str, index: int | None) -> tuple[str, _native.Arrays | None]:
    kind, _, number = device.partition(":")
    if kind not in _TORCH_GPUS or not (
        sys.modules.get("torch") or importlib.util.find_spec("torch")
    ):
        return device, None
    from moe_router._torch import arrays

    gpu = arrays.find_gpu(kind, int(number) if number else index)
    # Where torch lacks the device, the backend gives the reason.
    return (device, None) if gpu is None else (str(gpu), arrays.on_gpu(gpu))


def _find_arrays(
    device: str, on_device: _native.Arrays | None, array: object, name: str, host_memory: bool
) -> _native.Arrays:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(array, torch.Tensor):
        from moe_router._torch import arrays

        if on_device is not None:
            return on_device
        if host_memory:
            return arrays.on_cpu()
        raise UnsupportedError(f"the router is on {device}, for which torch gives us no stream")
    if numpy is not None and isinstance(array, numpy.ndarray):
        if host_memory:
            return _native.numpy_arrays()
        raise InvalidArgumentError(f"{name} is a NumPy array, wanted a torch tensor on {device}")
    raise TypeError(
        f"{name} is of type {type(array).__name__}, wanted a NumPy array or a torch tensor"
    )
