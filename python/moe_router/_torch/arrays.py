"""What the binding must know of the installed torch."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moe_router import _native
from moe_router._errors import InvalidArgumentError, UnavailableError, UnsupportedError
from moe_router._torch import counts, private

_Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

# moer_stream_kind
_STREAM_CUDA = 1
_STREAM_SYCL = 2
# In the torch module of a third party's device.
_STREAM_HOOK = "moe_router_stream"


@dataclasses.dataclass(frozen=True)
class TorchHooks:
    device: torch.device
    empty_strided: _Empty
    # Gives a moer_stream's kind, runtime_major and handle. None on a CPU.
    current_stream: Callable[[], tuple[int, int, int]] | None
    # Without it the binding asks each tensor for its shape, strides, type and address.
    exchange_api: object
    library: str = str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
    begin_counting: Callable[[torch.Tensor], bool] = counts.begin
    add_counts: Callable[[torch.Tensor, torch.Tensor], None] = counts.add_on_stream
    # While one of them is true, something records or rewrites torch's calls.
    watchers: tuple[Callable[[], object], ...] = (
        private.count_dispatch_modes,
        private.is_function_mode_enabled,
        private.is_jit_tracing,
    )


def on_cpu() -> _native.Arrays:
    cpu = torch.device("cpu")
    empty = private.empty_strided_cpu or _empty_on(cpu)
    return _native.torch_arrays(TorchHooks(cpu, empty, None, _exchange_api()))


def find_device(kind: str, index: int | None) -> torch.device | str:
    """Gives the reason if torch has no such device, or no stream for it."""
    if kind == "cuda" and torch.version.hip is not None:
        raise UnsupportedError(
            "AMD GPUs are not served: this torch is built for ROCm, and the cuda backend needs an "
            "NVIDIA GPU"
        )
    module: Any = getattr(torch, kind, None)
    if kind not in ("cuda", "xpu"):
        if module is None or kind != private.private_use_name():
            return (
                f"torch has no device named {kind}. First import the vendor's package that "
                "registers it as torch's PrivateUse1 backend"
            )
        if not hasattr(module, _STREAM_HOOK):
            return f"torch.{kind} has no function {_STREAM_HOOK}(index), which gives us its stream"
    count = module.device_count() if module.is_available() else 0
    if (index or 0) >= count:
        return f"torch {torch.__version__} finds {count} {kind} devices"
    if hasattr(module, "init"):
        module.init()
    return torch.device(kind, module.current_device() if index is None else index)


def on_device(device: torch.device) -> _native.Arrays:
    hooks = TorchHooks(device, _empty_on(device), _stream_getter(device), _exchange_api())
    return _native.torch_arrays(hooks)


def _stream_getter(device: torch.device) -> Callable[[], tuple[int, int, int]]:
    index = device.index
    if device.type in ("cuda", "xpu"):
        raw_stream = private.raw_stream_getter(device.type)
        kind, major = (_STREAM_CUDA, 0) if device.type == "cuda" else (_STREAM_SYCL, _sycl_major())
        return lambda: (kind, major, raw_stream(index))
    hook = getattr(getattr(torch, device.type), _STREAM_HOOK)

    def vendors_stream() -> tuple[int, int, int]:
        match stream := hook(index):
            case (int(kind), int(handle)) if 0 < kind < 2**31:
                return kind, 0, handle
        raise InvalidArgumentError(
            f"torch.{device.type}.{_STREAM_HOOK} gave {stream!r}, wanted a moer_stream's kind and "
            "handle as two integers"
        )

    return vendors_stream


def _exchange_api() -> object:
    return getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)


def _empty_on(device: torch.device) -> _Empty:
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def _sycl_major() -> int:
    """The SYCL runtime's major version, from the library that torch's XPU layer links."""
    library = Path(torch.__file__).parent / "lib" / "libc10_xpu.so"
    needed = re.search(rb"libsycl(?:-preview)?\.so\.(\d+)", library.read_bytes())
    if needed is None:
        raise UnavailableError(f"{library} names no SYCL runtime, so its queues cannot be used")
    return int(needed[1])
