"""One router module of a model, while moe-router stands in for its method."""

from __future__ import annotations

import warnings
from math import inf
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from moe_router import Router, UnsupportedError, _emit
from moe_router._torch import private
from moe_router.transformers import _calls, _review
from moe_router.transformers._calls import UnservedError
from moe_router.transformers._kinds import KINDS
from moe_router.transformers._picker import Picker
from moe_router.transformers._shadow import Shadow, is_shadowed, shadows_of
from moe_router.transformers._trial import try_router

# The binding then declines a call whose logits or bias hold a NaN or an infinity.
_IF_FINITE = {**_emit.options(torch.int64, None), "if_finite": 1}


class Site(Picker, Shadow):
    """Each call compares what the class's method depends on with what it was at the last review."""

    exact_gate: object = None
    """True if we compute the logits too."""
    objection: str | None = None
    """Why the class's own method runs, as of the last review."""
    _watched: tuple[str, ...] = ("__class__.forward",)
    _read = attrgetter(*_watched)
    _seen: tuple[Any, ...] | None = None

    def __init__(self, name: str, module: nn.Module, kind_name: str, router: Router) -> None:
        self.name = name
        self.kind_name = kind_name
        self.router = router
        self._derive()
        Shadow.__init__(self, module)

    def _derive(self) -> None:
        self.kind = KINDS[self.kind_name]
        self.method = self.kind.method
        if not self.kind.routing.items() <= self.router.routing.items():
            self.router = Router(self.router.config, routing=self.kind.routing)
        routing = self.router.routing
        self.top_k: int = routing["top_k"]
        self.ids_dtype = torch.int64 if self.router.serves("i64_ids") else torch.int32
        self.device = torch.device(self.router.device)
        self._on_cpu = self.device.type == "cpu"
        self._is_direct = self._on_cpu and self.ids_dtype is torch.int64
        self._num_logits = routing["num_experts"] + routing["num_fused_shared_experts"]
        self._saturates = routing["scoring_func"] == "sigmoid"

    def __getstate__(self) -> dict[str, Any]:
        seen = None if self.objection else self._seen  # another's code may not pickle
        return {**vars(self), "kind": None, "tape": None, "_seen": seen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._derive()
        if "_seen" not in state:  # pickled by 0.1.0 or 0.2.0
            vars(self.module)[private.REPLICATE] = self.replicate

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given: Any = args[0] if args else kwargs.get("hidden_states", kwargs.get("router_logits"))
        if is_dynamo_compiling():
            objection = self.objection if self._is_unchanged() else "it has changed"
        else:
            try:
                is_unchanged = self._read(self.module) == self._seen
            except AttributeError:
                is_unchanged = self._is_unchanged()
            if not is_unchanged:
                with private.without_dispatch_modes(), private.without_torch_func():
                    self.review(given.shape[-1])
            objection = self.objection
        is_here = given.is_cpu if self._on_cpu else given.device == self.device
        if not is_here or given.dtype is torch.float64:
            objection = f"its input is {given.dtype} on {given.device}"
        elif objection is None and self.kind.skips:
            objection = _review.skipped_hooks(self)
        if objection is None:
            try:
                return self.kind.call(self, *args, **kwargs)
            except UnservedError as unserved:
                objection = unserved.args[0]
        self._give_way(objection)
        return self.original(*args, **kwargs)

    # What stands in for the method in the models that releases 0.1.0 and 0.2.0 pickled.
    __call__ = usual = hashed = dbrx = gemma = inkling = jetmoe = forward
    laguna = llama4 = muse_spark = phi = zaya = forward

    def project(self, rows: Tensor) -> tuple[Tensor, torch.dtype]:
        """The gate's product, and the type that the class's own product has."""
        if self.exact_gate:
            gate: Any = self.kind.gate
            if (objection := _review.gate_objection(self)) is None:
                holder = gate.holder(self.module)
                weight, bias = holder.weight, holder.bias if gate.has_bias else None
                self._check_outputs(len(weight))
                logits = self.router.logits(rows, gate_weight=weight, gate_bias=bias)
                return logits, gate.dtype or weight.dtype
            _warn(f"torch computes the gate of {self.name}, which changed after patch: {objection}")
        logits = self.kind.project(self.module, rows)
        return logits, logits.dtype

    def select(
        self, logits: Tensor, bias: Tensor | None = None, **tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`pick`, but with NaN as torch has it, where the contract gives finite weights."""
        if (outputs := logits.shape[1]) != self._num_logits:
            self._check_outputs(outputs)
        if self._is_direct and self.tape is None and not is_dynamo_compiling():
            # At decode this code is cold, and each Python call on the way costs a microsecond.
            inputs = {"logits": logits, "correction_bias": bias, **tensors}
            routed: Any = private.current_graph_task_id() == -1 and self.router._native.try_call(
                "route", inputs, _IF_FINITE, _emit.WEIGHTS_AND_IDS, None
            )
            if routed:
                return routed  # type: ignore[no-any-return]
        if bias is not None:
            bias = bias.detach().nan_to_num(inf, inf, -inf)  # torch.topk puts NaN first
        weights, ids = self.pick(logits, correction_bias=bias, **tensors)
        scored = logits.detach()
        if "token_ids" in tensors:
            scored = scored.gather(1, ids.clamp(min=0))
        highest = scored.amax(-1, keepdim=True)
        return weights.add(highest.tanh() if self._saturates else highest, alpha=0), ids

    def _check_outputs(self, count: int) -> None:
        if count != self._num_logits:
            raise UnservedError(f"its gate has {count} outputs, wanted {self._num_logits}")

    def review(self, hidden_size: int) -> None:
        """Decides whether we may stand in for the module as it is now."""
        self.objection = _review.foreign_code(self) or try_router(self, hidden_size)
        # Never a lone path, for which attrgetter gives no tuple.
        self._watched = (*_review.watched_paths(self), "__class__.forward")
        self._read = attrgetter(*self._watched)
        self._seen = tuple(_review.follow(self.module, path) for path in self._watched)

    def _is_unchanged(self) -> bool:
        """The compiler turns these comparisons into guards."""
        return self._seen is not None and all(
            _review.follow(self.module, path) == self._seen[at]
            for at, path in enumerate(self._watched)
        )

    def _give_way(self, reason: str) -> None:
        if self.is_taped:
            raise UnsupportedError(
                f"the routes of {self.name} can't be recorded, replayed or counted, since it runs "
                f"transformers' own code: {reason}"
            )
        _warn(f"{self.name} runs transformers' own code: {reason}")

    def refuse_a_random_rule(self) -> None:
        if self.kind.call is _calls.phi and self.module.training:
            raise UnsupportedError(
                f"{self.name} draws its experts at random in training mode, by its own code, so "
                "its routes can't be recorded, replayed or counted there: call eval() on the model"
            )

    def replicate(self) -> nn.Module:
        self._give_way("nn.DataParallel has made replicas of it")
        return super().replicate()


def sites_of(model: nn.Module) -> list[Site]:
    return shadows_of(model, Site)


def is_patched(router: nn.Module) -> bool:
    return is_shadowed(router, Site)


def _warn(message: str) -> None:
    if not is_compiling():
        warnings.warn(message, RuntimeWarning, stacklevel=1)
