"""The Router class."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from moe_router import _config, _emit, _gate_scale, _open, _projection, _torch
from moe_router._errors import InvalidArgumentError
from moe_router._gate import Gate
from moe_router._plan import Plan
from moe_router._projection import Projection

Array = TypeVar("Array")

_WHOLE_PLAN: dict[str, Any] = dict.fromkeys(Plan._fields)

if TYPE_CHECKING:
    from moe_router._config import ConfigSource


class Router:
    """Picks each token's experts and weighs them. Threads may share one.

    `config` is the path of a YAML file, a model's folder or its config.json, or a dict shaped like
    the YAML, in which `model` may be a config.json's contents. Keywords override its top-level
    keys, and `routing` only the settings that it names. What would fail a valid call fails here.
    """

    _purpose = ""  # what an adapter uses it for, if not for selection

    def __init__(self, config: ConfigSource = None, **overrides: Any) -> None:
        self._resolved = _config.load(config, overrides).describe()
        settings = self.config
        self._gate_scale: float = settings.pop("gate_scale", 1)
        self._settings = _open.settings_of(settings)
        self._native = _open.open_router(self._settings)
        self._device: str = json.loads(self._native.describe())["device"]
        self._serves = self._native.serves()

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
        model = json.loads(self._resolved)["model"]
        if model is not None and self._gate_scale != 1:
            model = _gate_scale.ScaledModel(model)
            del model["gate_scale"]
        return {**json.loads(self._native.describe()), "model": model}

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
        out: Sequence[Array | None] | None = None,
        **tensors: Array | None,
    ) -> tuple[Array, ...]:
        """Returns (weights, ids), followed by the outputs that `emit` names, in its order.

        `tensors` are the inputs of docs/routing.md by name, such as correction_bias or
        padding_mask. They are all NumPy arrays or all torch tensors, and so are the outputs.
        `hidden_states` comes with a `gate_weight`, or with a prepared `gate`. `emit` may name
        logical_ids, packed, expert_load, logits and dropped_weight. A tensor given as `expert_load`
        is added to. `ids_dtype` is int32 (the default) or int64. `out` has a buffer, or None, for
        each output.
        """
        tensors["logits"] = logits
        outputs = _emit.WEIGHTS_AND_IDS if out is None and emit == "" else _emit.outputs(emit, out)
        options = (
            {} if ids_dtype is None and out is None else _emit.options(ids_dtype, outputs["ids"])
        )
        return self._call("route", tensors, options, outputs, gate)

    def logits(
        self,
        hidden_states: Array,
        gate: Gate | None = None,
        *,
        gate_weight: Array | None = None,
        gate_bias: Array | None = None,
    ) -> Array:
        """The gate alone, in f32."""
        inputs = {
            "hidden_states": hidden_states,
            "gate_weight": gate_weight,
            "gate_bias": gate_bias,
        }
        logits: Array = self._call("logits", inputs, {}, {"logits_out": None}, gate)[0]
        return logits

    def plan(
        self,
        ids: Array,
        block_size: int = 1,
        num_experts: int | None = None,
        expert_map: Array | None = None,
        empty_slots: str = "drop",
        *,
        out: Plan | None = None,
        num_empty_blocks: Array | None = None,
    ) -> Plan:
        """Sorts the slots of `ids` by expert, and pads each expert's run to whole blocks.

        `num_experts` is by default the physical and shared experts. Empty slots are left out, or
        with "first" form a run before expert 0. With `out`, only the buffers that it has are
        written, and it is returned. Beside `out`, `num_empty_blocks` is a further buffer.
        """
        inputs = {"ids": ids, "expert_map": expert_map}
        options = {"block_size": block_size}
        if num_experts is not None:
            options["num_experts"] = num_experts
        if empty_slots == "first":
            options["empty_slots"] = 1
        elif empty_slots != "drop":
            raise InvalidArgumentError(f"empty_slots is {empty_slots!r}, wanted 'drop' or 'first'")
        if out is None and num_empty_blocks is None:
            return Plan(*self._call("plan", inputs, options, _WHOLE_PLAN))
        if out is None:
            raise InvalidArgumentError("num_empty_blocks is given, but out is not")
        _check_plan("out", out)
        buffers = {name: out[at] for at, name in enumerate(_WHOLE_PLAN) if out[at] is not None}
        if num_empty_blocks is not None:
            buffers["num_empty_blocks"] = num_empty_blocks
        if not buffers:
            raise InvalidArgumentError("out has no buffer, wanted at least one")
        self._call("plan", inputs, options, buffers)
        return out

    def permute(self, hidden_states: Array, plan: Plan) -> Array:
        """Copies each slot's token to the slot's row: [M, H], grouped by expert.

        Padding is zeroed, and so are the rows from `plan.num_padded` on.
        """
        _check_plan("plan", plan)
        inputs = {
            "hidden_states": hidden_states,
            "sorted_slots": plan.sorted_slots,
            "slot_rows": plan.slot_rows,
        }
        rows: Array = self._call("permute", inputs, {}, {"rows": None})[0]
        return rows

    def combine(self, expert_outputs: Array, weights: Array, plan: Plan) -> Array:
        """Sums each token's rows by their weights: [T, H], in the type of `expert_outputs`."""
        _check_plan("plan", plan)
        inputs = {
            "expert_outputs": expert_outputs,
            "weights": weights,
            "slot_rows": plan.slot_rows,
            "offsets": plan.offsets,
        }
        output: Array = self._call("combine", inputs, {}, {"output": None})[0]
        return output

    def experts(
        self,
        hidden_states: Array,
        weights: Array,
        ids: Array,
        *,
        gate_proj: Projection | None = None,
        up_proj: Projection,
        down_proj: Projection,
        activation: str = "silu",
        limit: float | None = None,
        up_limit: float | None = None,
        alpha: float | None = None,
        expert_map: Array | None = None,
        weights_on_input: bool = False,
    ) -> Array:
        """Runs each slot's expert, and sums each token's weighted results: [T, H].

        The output has the type of `hidden_states`, and no gradient. `gate_proj` is None for experts
        without a gate. docs/experts.md has the activations and their parameters.
        """
        projections = gate_proj, up_proj, down_proj
        function = activation, limit, up_limit, alpha
        layout = {"weights_on_input": 1} if weights_on_input else {}
        output: Array = _projection.run_experts(
            self, hidden_states, ids, weights, projections, function, layout, expert_map
        )
        return output

    def serves(self, *uses: str) -> bool:
        """Whether calls may use all that these names of the config's `uses` list stand for."""
        for name in uses:
            if name not in self._serves:
                raise InvalidArgumentError(
                    f"serves names {name!r}, wanted any of {list(self._serves)}"
                )
        return all(self._serves[name] for name in uses)

    def prepare_gate(self, gate_weight: Array, gate_bias: Array | None = None) -> Gate:
        """Copies a gate, for route(hidden_states=..., gate=...)."""
        return Gate(self, *self._scaled(gate_weight, gate_bias))

    def _scaled(self, gate_weight: Any, gate_bias: Any) -> tuple[Any, Any]:
        scale = self._gate_scale
        return _gate_scale.scaled(gate_weight, scale), _gate_scale.scaled(gate_bias, scale)

    def _call(
        self,
        operation: str,
        inputs: dict[str, Any],
        options: dict[str, Any],
        outputs: dict[str, Any],
        gate: Gate | None = None,
    ) -> tuple[Any, ...]:
        """Goes straight to the binding, unless torch must see the call."""
        if gate is not None:
            self._check_gate(gate, inputs)
        elif self._gate_scale != 1 and "gate_weight" in inputs:
            weight, bias = self._scaled(inputs["gate_weight"], inputs.get("gate_bias"))
            inputs = {**inputs, "gate_weight": weight, "gate_bias": bias}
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
        if (gate._router._settings, gate._router._gate_scale) != (self._settings, self._gate_scale):
            raise InvalidArgumentError("gate: another router prepared it")

    def __reduce__(self) -> tuple[type[Router], tuple[dict[str, Any]]]:
        return type(self), (self.config,)

    def __repr__(self) -> str:
        routing, backend = self.routing, self.info["backend"]
        rule = "Router: {top_k} of {num_experts} experts by {scoring_func}".format_map(routing)
        return f"<{self._purpose or rule}, {backend['name']} ({backend['isa']}) on {self.device}>"


def _check_plan(name: str, plan: object) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(f"{name} is of type {type(plan).__name__}, wanted a moe_router.Plan")
