"""One worker's routers, found by the flags of the layers that they serve."""

import logging
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from moe_router import _config, _layer_log, _torch
from moe_router._engines import VARIABLE
from moe_router._errors import InvalidArgumentError
from moe_router._router import Router


class Plan(NamedTuple):
    routing: dict[str, Any]
    uses: tuple[str, ...] = ()


class Layer(Protocol):
    """A layer's flags, as a tuple of plain values, which torch.compile can look up."""

    @property
    def device(self) -> str: ...

    def plan(self) -> Plan | str:
        """What gives the engine's own result, or why nothing does."""


def group_settings(count: int | None, kept: int | None, *, biased: bool) -> dict[str, Any]:
    if count is None or count == 1:
        return {}
    score = "top2_sum" if biased else "max"
    return {"num_expert_group": count, "topk_group": kept, "group_score": score}


class Routers:
    def __init__(self, config: dict[str, Any], logger: logging.Logger) -> None:
        self._config = config
        self._logger = logger
        self._decided: dict[Layer, Router | str] = {}
        self._said: set[object] = set()

    def decide(self, layer: Layer) -> Router | str:
        """Creates the layer's router, or says why the layer stays with the engine."""
        if layer not in self._decided:
            self._decided[layer] = self._create(layer)
        return self._decided[layer]

    def find(self, layer: Layer) -> Router | None:
        """For a call. Only a layer that was built outside the engine's loader is new here."""
        decided = self._decided.get(layer)
        if decided is None:
            decided = self.decide(layer)
            self.report("a call", [("a new kind of layer", decided)])
        return None if isinstance(decided, str) else decided

    def report(self, model: str, layers: Iterable[tuple[str, Router | str]]) -> None:
        """Logs a model's layers, once even if it is loaded again."""
        decided = dict(layers)
        self._once(
            (model, *decided.items()), lambda: _layer_log.log_layers(self._logger, model, decided)
        )

    def report_call_left(self, reason: str) -> None:
        if not _torch.is_compiling():
            self._once(reason, lambda: self._logger.warning("moe-router left a call: %s", reason))

    def _once(self, key: object, say: Callable[[], None]) -> None:
        if key not in self._said:
            self._said.add(key)
            say()

    def _create(self, layer: Layer) -> Router | str:
        if self._config.get("device", layer.device) != layer.device:
            raise InvalidArgumentError(
                f"{VARIABLE}: device is {self._config['device']}, "
                f"but the engine runs on {layer.device}"
            )
        plan = layer.plan()
        if isinstance(plan, str):
            return plan
        try:
            _config.load({"routing": plan.routing}, {}).describe()
        except InvalidArgumentError as outside_limits:
            return re.sub(r"^config(:\d+)?: ", "", str(outside_limits))
        uses = sorted({*self._config.get("uses", ()), *plan.uses})
        return Router(self._config, routing=plan.routing, device=layer.device, uses=uses)
