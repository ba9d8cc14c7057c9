"""The Gate class."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_router._router import Router


class Gate:
    """A gate's weight and bias as they were when prepared or last refreshed.

    It keeps a plain copy of both beside the backend's, for graphs and pickles to carry.
    """

    def __init__(self, router: Router, gate_weight: Any, gate_bias: Any = None) -> None:
        self._router = router
        self._settings = router._settings
        self._native = router._native.prepare_gate(gate_weight, gate_bias)
        self._weight = _copy(gate_weight)
        self._bias = None if gate_bias is None else _copy(gate_bias)
        self._publish()

    def refresh(self, gate_weight: Any, gate_bias: Any = None) -> None:
        """Rewrites the gate in place from tensors of the same shapes and types.

        Compiled and captured graphs follow. On a CPU no call may be using the gate meanwhile.
        """
        if _is_torch(gate_weight) != _is_torch(self._weight):
            wanted = "a torch tensor" if _is_torch(self._weight) else "a NumPy array"
            raise TypeError(
                f"gate_weight is of type {type(gate_weight).__name__}, wanted {wanted} as before"
            )
        self._router._native.refresh_gate(self._native, gate_weight, gate_bias)
        _overwrite(self._weight, gate_weight)
        if self._bias is not None:
            _overwrite(self._bias, gate_bias)
        self._publish()

    def __reduce__(self) -> tuple[type[Gate], tuple[Router, Any, Any]]:
        return type(self), (self._router, self._weight, self._bias)

    def _publish(self) -> None:
        if _is_torch(self._weight):
            from moe_router import _torch_gates

            self._native.requires_grad = any(
                tensor is not None and tensor.requires_grad for tensor in (self._weight, self._bias)
            )
            _torch_gates.remember(self._router._native, self._native, self._weight, self._bias)


def _is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _copy(array: Any) -> Any:
    if not _is_torch(array):
        return array.copy()
    from moe_router import _torch_gates

    return _torch_gates.snapshot(array)


def _overwrite(copy: Any, array: Any) -> None:
    if _is_torch(copy):
        copy.requires_grad_(array.requires_grad).detach().copy_(array.detach())
    else:
        copy[...] = array
