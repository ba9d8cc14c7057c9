"""The Router class."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from moe_router import _config, _emit, _open, _torch
from moe_router._errors import InvalidArgumentError
from moe_router._gate import Gate

Array = TypeVar("Array")

if TYPE_CHECKING:
    from moe_router._config import ConfigSource


class Router:
    """Picks each token's experts and weighs them. Threads may share one.

    `config` is the path of a YAML file, a model's folder or its config.json, or a dict shaped like
    the YAML, in which `model` may be a config.json's contents. Keywords override its top-level
    keys, and `routing` only the settings that it names. What would fail a valid call fails here.
    """

    def __init__(self, config: ConfigSource = None, **overrides: Any) -> None:
        loaded = _config.load(config, overrides)
        self._resolved = loaded.describe()
        self._settings = _open.settings_of(self.config)
        self._native = _open.open_router(self._settings, loaded)
        self._device: str = json.loads(self._native.describe())["device"]

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config, from which Router makes an equal router without any file."""
        return dict(json.loads(self._resolved)["config"])

    @property
    def routing(self) -> dict[str, Any]:
        """Every routing setting."""
        return dict(self.config["routing"])

    @property
    def info(self) -> dict[str, Any]:
        """The settings, the backend and why it was chosen, and what is known of the model."""
        return {**json.loads(self._native.describe()), "model": json.loads(self._resolved)["model"]}

    @property
    def device(self) -> str:
        """Where tensors must be, such as "cpu" or "cuda:0"."""
        return self._device

    def route(
        self,
        logits: Array | None = None,
        *,
        gate: Gate | None = None,
        emit: str | Sequence[str] = "",
        ids_dtype: object = None,
        **tensors: Array | None,
    ) -> tuple[Array, ...]:
        """Returns (weights, ids), followed by the outputs that `emit` names, in its order.

        `tensors` are the inputs of docs/routing.md by name, such as correction_bias or
        padding_mask. They are all NumPy arrays or all torch tensors, and so are the outputs.
        `hidden_states` comes with a prepared `gate`, or with a `gate_weight` that each call
        prepares anew. `emit` may name logical_ids, packed, expert_load and logits. A tensor given
        as `expert_load` is added to. `ids_dtype` is int32 (the default) or int64.
        """
        tensors["logits"] = logits
        plain = isinstance(emit, str) and not emit
        outputs = _emit.WEIGHTS_AND_IDS if plain else _emit.outputs(emit, None)
        options = {} if ids_dtype is None else {"i64_ids": _is_int64(ids_dtype)}
        return self._call("route", tensors, options, outputs, gate)

    def prepare_gate(self, gate_weight: Array, gate_bias: Array | None = None) -> Gate:
        """Copies a gate into the backend's own layout, for route(hidden_states=..., gate=...).

        Multiply it by the model's `info["model"]["gate_scale"]` first, if that is not 1.
        """
        return Gate(self, gate_weight, gate_bias)

    def _call(
        self,
        operation: str,
        inputs: dict[str, Any],
        options: dict[str, int],
        outputs: dict[str, Any],
        gate: Gate | None = None,
    ) -> tuple[Any, ...]:
        """Goes straight to the binding, unless torch must see the call."""
        if gate is not None:
            self._check_gate(gate, inputs)
        if not _torch.is_compiling():
            copy = None if gate is None else gate._native
            results = self._native.try_call(operation, inputs, options, outputs, copy)
            if results is not None:
                return results
        from moe_router._torch import entry

        if gate is not None:
            inputs = {**inputs, "gate_weight": gate._weight, "gate_bias": gate._bias}
        return entry.call(operation, self._settings, inputs, options, outputs)

    def _check_gate(self, gate: object, inputs: dict[str, Any]) -> None:
        if not isinstance(gate, Gate):
            raise TypeError(f"gate is of type {type(gate).__name__}, wanted prepare_gate's result")
        if inputs.get("gate_weight") is not None or inputs.get("gate_bias") is not None:
            raise InvalidArgumentError("a prepared gate excludes gate_weight and gate_bias")
        if gate._settings != self._settings:
            raise InvalidArgumentError("gate: another router prepared it")

    def __reduce__(self) -> tuple[type[Router], tuple[dict[str, Any]]]:
        return type(self), (self.config,)

    def __repr__(self) -> str:
        routing, backend = self.routing, self.info["backend"]
        return (
            f"<Router: {routing['top_k']} of {routing['num_experts']} experts by "
            f"{routing['scoring_func']}, {backend['name']} ({backend['isa']}) on {self.device}>"
        )


def _is_int64(dtype: object) -> int:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    if name in ("torch.int64", "int64"):
        return 1
    if name in ("torch.int32", "int32"):
        return 0
    raise InvalidArgumentError(f"ids_dtype is {name}, wanted int32 or int64")
