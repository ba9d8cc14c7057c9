"""The Router class."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from moe_router import _config, _open, _torch_loader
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
        correction_bias: Array | None = None,
        hidden_states: Array | None = None,
        gate: Gate | None = None,
        gate_weight: Array | None = None,
        gate_bias: Array | None = None,
        expert_scale: Array | None = None,
        forced_ids: Array | None = None,
        token_ids: Array | None = None,
        token_to_experts: Array | None = None,
        logical_to_physical: Array | None = None,
        replica_count: Array | None = None,
        num_valid_tokens: Array | None = None,
        padding_mask: Array | None = None,
        expert_load: Array | None = None,
        emit: str | Sequence[str] = "",
        ids_dtype: object = None,
    ) -> tuple[Array, ...]:
        """Returns (weights, ids), followed by the outputs that `emit` names, in its order.

        The tensors are all NumPy arrays or all torch tensors, and so are the outputs.
        `hidden_states` comes with a prepared `gate`, or with a `gate_weight` that each call
        prepares anew. `emit` may name logical_ids, packed, expert_load and logits. A tensor given
        as `expert_load` is added to. `ids_dtype` is int32 (the default) or int64.
        """
        inputs = (
            logits,
            hidden_states,
            gate_weight,
            gate_bias,
            correction_bias,
            expert_scale,
            forced_ids,
            token_ids,
            token_to_experts,
            logical_to_physical,
            replica_count,
            num_valid_tokens,
            padding_mask,
            expert_load,
        )
        if not isinstance(emit, str):
            emit = ",".join(emit)
        i64_ids = ids_dtype is not None and _is_int64(ids_dtype)
        if gate is not None and not isinstance(gate, Gate):
            raise TypeError(f"gate is of type {type(gate).__name__}, wanted prepare_gate's result")
        if not _torch_loader.is_compiling():
            prepared = None if gate is None else gate._native
            outputs = self._native.try_route(inputs, prepared, emit, i64_ids)
            if outputs is not None:
                return outputs
        from moe_router import _torch_ops

        return _torch_ops.route(self._settings, inputs, gate, emit, i64_ids)

    def prepare_gate(self, gate_weight: Array, gate_bias: Array | None = None) -> Gate:
        """Copies a gate into the backend's own layout, for route(hidden_states=..., gate=...).

        Multiply it by the model's `info["model"]["gate_scale"]` first, if that is not 1.
        """
        return Gate(self, gate_weight, gate_bias)

    def __reduce__(self) -> tuple[type[Router], tuple[dict[str, Any]]]:
        return type(self), (self.config,)

    def __repr__(self) -> str:
        routing, backend = self.routing, self.info["backend"]
        return (
            f"<Router: {routing['top_k']} of {routing['num_experts']} experts by "
            f"{routing['scoring_func']}, {backend['name']} ({backend['isa']}) on {self.device}>"
        )


def _is_int64(dtype: object) -> bool:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    if name in ("torch.int64", "int64"):
        return True
    if name in ("torch.int32", "int32"):
        return False
    raise InvalidArgumentError(f"ids_dtype is {name}, wanted int32 or int64")
