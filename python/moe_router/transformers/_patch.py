"""Swapping a model's routers and experts for ours, and swapping them back."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from moe_router import InvalidArgumentError, _config
from moe_router._layer_log import log_layers
from moe_router.transformers._blocks import TakenBlock
from moe_router.transformers._experts import taken_experts_of
from moe_router.transformers._loading import take_blocks
from moe_router.transformers._packed import taken_packed_of
from moe_router.transformers._places import outermost_models
from moe_router.transformers._planner import Outcomes, Planner, StandIn
from moe_router.transformers._shadow import shadows_of
from moe_router.transformers._site import sites_of

_logger = logging.getLogger("moe_router.transformers")

_FROM_THE_MODEL = {"config", "device", "layer", "model", "routing"}


@dataclass(frozen=True)
class Patch:
    """What `patch` did. Leaving a `with` block undoes it."""

    taken: tuple[str, ...]
    """The names of the modules that now route through moe-router."""
    left: dict[str, str]
    """The names of the routers that were left alone, each with the reason."""
    _stand_ins: list[StandIn] = field(repr=False)
    experts_taken: tuple[str, ...] = ()
    """The names of the experts modules that now run the implementation `moe_router`."""
    experts_left: dict[str, str] = field(default_factory=dict)
    gates_taken: tuple[str, ...] = ()
    """With `exact_gate`, the names of the routers whose logits moe-router computes too."""
    gates_left: dict[str, str] = field(default_factory=dict)
    _models: tuple[nn.Module, ...] = field(default=(), repr=False)

    def undo(self) -> None:
        """Leaves the model as it was loaded, with our experts if it named them."""
        for stand_in in self._stand_ins:
            stand_in.remove()
        for model in self._models:
            take_blocks(model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        released = "_sites" in state  # 0.1.0 had only the first three fields
        vars(self).update(vars(Patch(*state.values())) if released else state)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()


def patch(model: nn.Module, *, experts: bool | None = None, **settings: Any) -> Patch:
    """Makes the model's routers pick and weigh their experts through moe-router.

    Each gets its routing settings from the model's config and its device from its weights, so move
    the model first. `experts` says whether moe-router also runs the experts;
    by default it does on a CPU. `settings` are other top-level config keys, such as `backend` and
    `exact_gate`. If a backend can't serve a router, this raises and changes nothing. A second call
    replaces the first.
    """
    if stated := sorted(_FROM_THE_MODEL & settings.keys()):
        raise InvalidArgumentError(f"patch takes {', '.join(stated)} from the model")
    if not isinstance(experts, bool | None):
        raise TypeError(f"experts is {experts!r}, wanted True, False or None")
    _config.load(None, settings)  # a wrong key is an error even if the model has no router
    models = list(outermost_models(model).values())
    if not models:
        raise TypeError(f"a {type(model).__name__} holds no transformers model")
    earlier = _stand_ins(model)
    unpatch(model)
    planner = Planner(settings, experts)
    try:
        planner.plan(model, models[0].config)
    except BaseException:
        for stand_in in earlier:
            stand_in.install()
        raise
    for stand_in in planner.stand_ins:
        stand_in.install()
    gates = {f"{name}'s gate": outcome for name, outcome in planner.gates.items()}
    log_layers(_logger, type(models[0]).__name__, planner.routers | gates | planner.experts)
    return Patch(
        *_split(planner.routers),
        planner.stand_ins,
        *_split(planner.experts),
        *_split(planner.gates),
        tuple(models),
    )


def unpatch(model: nn.Module) -> None:
    """Gives the model its own routers and experts back. A model that is not patched stays as is."""
    for stand_in in _stand_ins(model):
        stand_in.remove()


def _stand_ins(model: nn.Module) -> list[StandIn]:
    return [
        *sites_of(model),
        *taken_experts_of(model),
        *shadows_of(model, TakenBlock),
        *taken_packed_of(model),
    ]


def _split(outcomes: Outcomes) -> tuple[tuple[str, ...], dict[str, str]]:
    left = {name: reason for name, reason in outcomes.items() if isinstance(reason, str)}
    return tuple(name for name in outcomes if name not in left), left
