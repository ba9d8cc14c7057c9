"""The Gate class."""

import sys
from typing import Any, Protocol

from moe_router import _native


class _Router(Protocol):
    _native: _native.Router
    _settings: str
    _gate_scale: float

    def _scaled(self, gate_weight: Any, gate_bias: Any) -> tuple[Any, Any]: ...


class Gate:
    """A gate's weight and bias as they were when prepared or last refreshed.

    It keeps a plain copy of each, which graphs and pickles carry. Eager calls read a second copy,
    in the backend's own layout.
    """

    def __init__(self, router: _Router, gate_weight: Any, gate_bias: Any = None) -> None:
        self._router = router
        self._native = router._native.prepare_gate(gate_weight, gate_bias, _copy)
        self._weight, self._bias = self._native.weight, self._native.bias
        self._note_gradients()

    def refresh(self, gate_weight: Any, gate_bias: Any = None) -> None:
        """Rewrites the gate in place from tensors of the same shapes and types.

        Compiled and captured graphs follow. On a CPU, another thread's call gets the old weight and
        bias or the new ones.
        """
        if _is_torch(gate_weight) != _is_torch(self._weight):
            wanted = "a torch tensor" if _is_torch(self._weight) else "a NumPy array"
            raise TypeError(
                f"gate_weight is of type {type(gate_weight).__name__}, wanted {wanted} as before"
            )
        scaled = self._router._scaled(gate_weight, gate_bias)
        self._router._native.refresh_gate(self._native, *scaled, _overwrite)
        self._note_gradients()

    def __reduce__(self) -> tuple[type["Gate"], tuple[_Router, Any, Any]]:
        return type(self), (self._router, self._weight, self._bias)

    def _note_gradients(self) -> None:
        self._native.requires_grad = any(
            getattr(copy, "requires_grad", False) for copy in (self._weight, self._bias)
        )


def _is_torch(array: object) -> bool:
    """Imports nothing."""
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _copy(array: Any) -> Any:
    if _is_torch(array):
        from moe_router._torch import snapshots

        return snapshots.take(array)
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _overwrite(copy: Any, array: Any) -> None:
    if _is_torch(copy):
        from moe_router._torch import snapshots

        snapshots.overwrite(copy, array)
    else:
        copy[...] = array
