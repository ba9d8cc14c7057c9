"""Takes vLLM's routers.

A router from vLLM's factory becomes a subclass of itself with our _compute_routing. So what
follows the pick (capture, EPLB, the ids' type) and what it tells the expert kernels stay vLLM's.
"""

import functools
from typing import Any, NamedTuple

import torch

from moe_router._engines import formulas, tables, trial
from moe_router._engines import vllm_release as release
from moe_router._engines.routers import Routers
from moe_router._engines.vllm_rules import RouterLayer
from moe_router._router import Router

_IMAGE_TOKENS = 5  # DeepSeek-V4's ids from image_sentinel_lo on


class Built(NamedTuple):
    """What the factory was told, and a router does not keep."""

    num_experts: int  # without EPLB's replicas, which have no logits
    gated_shared_slots: int = 0


class Taken:
    """A base of each router that we took."""

    _moe_router: Router
    _moe_layer: RouterLayer
    _moe_formula: formulas.Formula | None
    _moe_padding: release.Padding | None

    def _compute_routing(
        self: Any,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: torch.Tensor | None = None,
    ) -> Any:
        layer, router = self._moe_layer, self._moe_router
        inputs = output_form(self._moe_padding, router_logits, indices_type)
        if self._moe_formula is not None:
            return self._moe_formula.route(router, hidden_states, router_logits, **inputs)
        if layer.hashed or layer.image_bias:
            inputs |= token_inputs(
                layer,
                router_logits,
                input_ids,
                self.e_score_correction_bias,
                self._hash_indices_table,
                self.bias_vl,
                self.image_sentinel_lo,
            )
        elif layer.biased:
            inputs["correction_bias"] = self.e_score_correction_bias
        if layer.zero_expert_type is None:
            return router.route(router_logits, **inputs)
        sizes = self.num_logical_experts, layer.num_experts
        real_experts = tables.table(router_logits.device, tables.real_experts, *sizes)
        weights, ids, dropped = router.route(
            router_logits, expert_map=real_experts, emit="dropped_weight", **inputs
        )
        self._zero_expert_output = (hidden_states * dropped[:, None]).to(hidden_states.dtype)
        return weights, ids


def output_form(
    padding: release.Padding | None, logits: torch.Tensor, ids_dtype: Any
) -> dict[str, Any]:
    if padding is None:
        return {}
    return {
        "padding_mask": padding(logits.shape[0]),
        "ids_dtype": torch.int64 if ids_dtype == torch.int64 else None,
    }


def token_inputs(
    layer: RouterLayer,
    logits: torch.Tensor,
    tokens: Any,
    bias: Any,
    table: Any,
    image_bias: Any,
    first_image: int,
) -> dict[str, Any]:
    """DeepSeek-V4's inputs that depend on the token."""
    if tokens is None and not layer.hashed:
        return {"correction_bias": bias}
    # Its draft layer shards the states and not the ids, of which vLLM's kernels read the first.
    tokens = tokens[: logits.shape[0]]
    inputs = {"token_ids": tokens, "token_to_experts": table} if layer.hashed else {}
    if layer.image_bias:
        text_bias = image_bias if layer.hashed else bias  # a hash layer's is never read
        inputs |= tables.image_inputs(tokens, text_bias, image_bias, first_image, _IMAGE_TOKENS)
    return inputs


def _subclass(native: type) -> type:
    # Python swaps an object's class only for one whose first base has the same layout.
    members = {
        "__module__": __name__,
        "_compute_routing": Taken._compute_routing,
        # From 0.36 this makes vLLM choose an expert kernel that calls the router.
        "supports_monolithic_kernels": property(lambda router: not router._moe_always_routes),
    }
    ours: type = type(native)(native.__name__, (native, Taken), members)
    globals()[native.__name__] = ours  # vLLM pickles the classes that compiled graphs check for
    return ours


_OURS = {native: _subclass(native) for native in release.ROUTER_CLASSES}
_NATIVE = {ours: native for native, ours in _OURS.items()}


def take(routers: Routers, router: Any, built: Built) -> Router | str:
    native = _NATIVE.get(type(router), type(router))
    router._moe_built = built
    if native not in _OURS:
        return leave(router, f"{native.__name__} has a rule of its own")
    padding = release.padding_of(router, native.__name__)
    if padding is release.padding_mask and not release.HAS_PADDING_MASK:
        return leave(router, release.HIDDEN_MASK)
    layer = _layer(router, native.__name__, built, masks_padding=padding is not None)
    formula = _formula(routers, router, layer)
    if isinstance(formula, str):
        return leave(router, formula)
    if formula is not None:
        layer = layer._replace(custom=formula.custom)
    decided = routers.decide(layer)
    if isinstance(decided, str):
        return leave(router, decided)
    router._moe_router, router._moe_layer, router._moe_formula = decided, layer, formula
    router._moe_padding, router._moe_always_routes = padding, routers.always_route
    if isinstance(formula, formulas.InklingGate):
        formula.gate.select_experts = functools.partial(formula.select_experts, decided)
    else:
        router.__class__ = _OURS[native]
    return decided


def leave(router: Any, reason: str) -> str:
    router.__class__ = _NATIVE.get(type(router), type(router))
    if isinstance(formula := vars(router).pop("_moe_formula", None), formulas.InklingGate):
        del formula.gate.select_experts
    return reason


def _formula(routers: Routers, router: Any, layer: RouterLayer) -> formulas.Formula | str | None:
    function = getattr(router, "custom_routing_function", None)
    # CPURouter looks at these flags first.
    if function is None or layer.grouped or layer.scoring_func == "sqrtsoftplus":
        return None
    formula = formulas.recognise(function, layer.renormalize)
    if isinstance(formula, str) or layer.aiter:
        return formula
    plain = formulas.CustomLayer(layer.device, layer.num_experts, layer.top_k, formula.custom)
    return trial.try_formula(routers, formula, function, plain, layer.renormalize) or formula


def _layer(router: Any, kind: str, built: Built, *, masks_padding: bool) -> RouterLayer:
    """A flag that a class does not keep is one that it ignores."""
    hashed = getattr(router, "_hash_indices_table", None) is not None
    bias = getattr(router, "e_score_correction_bias", None)
    zero_expert_type = getattr(router, "zero_expert_type", None)
    return RouterLayer(
        kind=kind,
        device=release.platform.device_type,
        num_experts=len(router.e_score_correction_bias) if zero_expert_type else built.num_experts,
        top_k=router.top_k,
        scoring_func=getattr(router, "scoring_func", "softmax"),
        renormalize=bool(router.renormalize),
        factor=getattr(router, "routed_scaling_factor", 1.0),
        biased=bias is not None and not hashed,
        grouped=bool(getattr(router, "use_grouped_topk", kind == "GroupedTopKRouter")),
        num_expert_group=getattr(router, "num_expert_group", None),
        topk_group=getattr(router, "topk_group", None),
        hashed=hashed,
        shared_slots=getattr(router, "num_fused_shared_experts", built.gated_shared_slots),
        shared_weight=getattr(router, "shared_expert_weight", 1.0),
        shared_gate=built.gated_shared_slots > 0 or release.has_shared_gate(router, kind),
        first_shared_id=router.global_num_experts,
        masks_padding=masks_padding,
        image_bias=kind == "FusedTopKBiasRouter"
        and getattr(router, "bias_vl", None) is not None
        and router.image_sentinel_lo > 0,
        zero_expert_type=zero_expert_type,
        aiter=release.uses_aiter(),
    )
