"""Makes the auxiliary loss count the experts that ran.

transformers, TRL and Liger compute it in a `load_balancing_loss_func` that sees only the logits,
and picks their top k again. So the logits that a model returns under replay carry the ids along.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_router import UnsupportedError
from moe_router._torch import private

_LOSS_FUNCTION = "load_balancing_loss_func"
_KEEP_THE_TOKENS = {"to", "float", "softmax", "cat"}


class ReplayedLogits(Tensor):
    """An ordinary tensor, except that its `topk` in the auxiliary loss gives the replayed ids."""

    ids: Tensor | None  # None where the model has merged several routers' logits

    @classmethod
    def of(cls, logits: Tensor, ids: Tensor | None) -> ReplayedLogits:
        replayed = logits.as_subclass(cls)
        replayed.ids = ids
        return replayed

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with private.without_subclass_functions():
            if name in ("__deepcopy__", "__reduce_ex__"):
                return function(args[0].as_subclass(Tensor).detach(), *args[1:], **kwargs)
            result = function(*args, **kwargs)
            if name == "topk" and sys._getframe(1).f_code.co_name == _LOSS_FUNCTION:
                return _replayed_top_k(args[0], result.indices)
            if name not in _KEEP_THE_TOKENS or not args or isinstance(result, cls):
                return result
            sources = args[0] if name == "cat" else args[:1]
            if not all(isinstance(each, cls) for each in sources):
                return result
            ids = [each.ids.to(result.device) for each in sources if each.ids is not None]
            return cls.of(result, torch.cat(ids) if len(ids) == len(sources) else None)


def _replayed_top_k(scores: ReplayedLogits, own: Tensor) -> Any:
    if scores.ids is None or scores.ids.numel() != own.numel():
        raise UnsupportedError(
            "under replay the auxiliary loss must count the experts that ran, and this model's "
            "router_logits are not those of its patched routers, one by one: "
            "pass output_router_logits=False"
        )
    ids = scores.ids.to(own).view_as(own)
    return torch.return_types.topk((scores.gather(-1, ids), ids))


class AuxLoss:
    """Collects the ids of the routers' calls, for the logits that `models` return."""

    def __init__(self, models: list[nn.Module]) -> None:
        self.models = models
        self._open_calls: list[list[Tensor]] = []

    def note(self, ids: Tensor) -> None:
        for ran in self._open_calls:
            ran.append(ids)

    def wrapper(self, call: Callable[[], Any], *_arguments: object) -> Any:
        ran: list[Tensor] = []
        self._open_calls.append(ran)
        try:
            output: Any = call()
        finally:
            self._open_calls.pop()
        logits = output["router_logits"] if _has_router_logits(output) else ()
        if ran and logits and not isinstance(logits[0], ReplayedLogits):
            ids = ran if len(ran) == len(logits) else [None] * len(logits)
            output["router_logits"] = tuple(map(ReplayedLogits.of, logits, ids))
        return output


def _has_router_logits(output: object) -> bool:
    return isinstance(output, Mapping) and isinstance(output.get("router_logits"), tuple)
