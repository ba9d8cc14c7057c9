"""One worker's routers, found by the flags of the layers that they serve."""

import logging
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch

from moe_router import _config, _layer_log
from moe_router._engines import VARIABLE
from moe_router._errors import InvalidArgumentError, UnsupportedError
from moe_router._router import Router

AITER = "AITER's kernels pad, scale and share by rules of their own"
BYPASSED = "its expert kernel routes by itself, so we get only batches that the engine routes first"
INLINE_TOP_K = "it calls torch.topk in the middle of its forward"


class Rule(NamedTuple):
    """What makes a router give the engine's own result."""

    routing: dict[str, Any]
    uses: tuple[str, ...] = ()
    optional: bool = False  # a backend that lacks it leaves the work to the engine, with no error
    name: str = ""  # in the log, of a router that picks no experts


class Layer(Protocol):
    """A layer's flags, as a tuple of plain values, which torch.compile can look up."""

    @property
    def device(self) -> str: ...

    def rule(self) -> Rule | str:
        """The layer's rule, or why it has none."""


class Custom(NamedTuple):
    """A model's own routing function, as settings."""

    settings: tuple[tuple[str, Any], ...]
    uses: tuple[str, ...] = ()


def group_settings(count: int | None, kept: int | None, *, biased: bool) -> dict[str, Any]:
    if count is None or count == 1:
        return {}
    score = "top2_sum" if biased else "max"
    return {"num_expert_group": count, "topk_group": kept, "group_score": score}


def plain_settings(num_experts: int, top_k: int = 1) -> dict[str, Any]:
    return {
        "num_experts": num_experts,
        "top_k": top_k,
        "scoring_func": "softmax",
        "renormalize": False,
    }


class Service(NamedTuple):
    """An operation other than selection. Its calls bring their own sizes, so layers share it."""

    name: str
    device: str
    uses: tuple[str, ...]
    num_experts: int = 1
    aiter: bool = False

    def rule(self) -> Rule | str:
        return (
            AITER
            if self.aiter
            else Rule(plain_settings(self.num_experts), self.uses, True, self.name)
        )


class Routers:
    def __init__(self, config: dict[str, Any], logger: logging.Logger) -> None:
        self.exact_gate = bool(config.get("exact_gate"))
        self.always_route = bool(config.get("always_route", self.exact_gate))
        self.replace_experts: bool | None = config.get("replace_experts")
        self._config = config
        self._logger = logger
        self._decided: dict[Layer, Router | str] = {}
        self._said: set[object] = set()

    def decide(self, layer: Layer) -> Router | str:
        """Creates the layer's router, or says why the layer stays with the engine."""
        if layer not in self._decided:
            self._decided[layer] = self._create(layer)
        return self._decided[layer]

    def find(self, layer: Layer, name: str = "a new kind of layer") -> Router | None:
        """For a call. Only a layer that was built outside the engine's loader is new here."""
        decided = self._decided.get(layer)
        if decided is None:
            decided = self.decide(layer)
            self.report("a call", [(name, decided)])
        return None if isinstance(decided, str) else decided

    def report(self, model: str, layers: Iterable[tuple[str, Router | str]]) -> None:
        """Logs a model's layers, once even if it is loaded again."""
        decided = dict(layers)
        self.once(
            (model, *decided.items()), lambda: _layer_log.log_layers(self._logger, model, decided)
        )

    def check_all_routed(self, layers: dict[str, Router | str], remedy: str) -> None:
        """Under `always_route`, stops at a layer that the engine would route."""
        for name, reason in layers.items() if self.always_route else ():
            if isinstance(reason, str):
                key = "always_route" if "always_route" in self._config else "exact_gate"
                raise UnsupportedError(
                    f"{VARIABLE} sets {key}, but the engine would route {name}: {reason}. "
                    f"{remedy if reason == BYPASSED else ''}To serve with such layers, set "
                    "`always_route: false`"
                )

    def report_call_left(self, reason: str) -> None:
        self.warn(f"left a call: {reason}")

    def report_features_off(self, features: dict[str, str]) -> None:
        for feature, problem in features.items():
            self.warn(f"does without {feature}: {problem}")

    def warn(self, text: str) -> None:
        if not torch.compiler.is_compiling():
            self.once(text, lambda: self._logger.warning("moe-router %s", text))

    def once(self, key: object, say: Callable[[], None]) -> None:
        if key not in self._said:
            self._said.add(key)
            say()

    def _create(self, layer: Layer) -> Router | str:
        if self._config.get("device", layer.device) != layer.device:
            raise InvalidArgumentError(
                f"{VARIABLE}: device is {self._config['device']}, "
                f"but the engine runs on {layer.device}"
            )
        rule = layer.rule()
        if isinstance(rule, str):
            return rule
        try:
            _config.load({"routing": rule.routing}, {}).describe()
        except InvalidArgumentError as outside_limits:
            return re.sub(r"^config(:\d+)?: ", "", str(outside_limits))
        config = dict(self._config)
        if "hidden_states" not in rule.uses:
            config.pop("exact_gate", None)  # or a backend without it would lose the selection too
        uses = sorted({*config.get("uses", ()), *rule.uses})
        try:
            router = Router(config, routing=rule.routing, device=layer.device, uses=uses)
        except UnsupportedError as lacking:
            if not rule.optional:
                raise
            return " ".join(str(lacking).split())
        router._purpose = rule.name
        return router
