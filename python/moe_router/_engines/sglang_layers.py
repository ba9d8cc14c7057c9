"""Reads a TopKConfig, and finds the router for one kind of call of its layer."""

from typing import Any, NamedTuple

import torch

from moe_router._engines import formulas, trial
from moe_router._engines import sglang_release as release
from moe_router._engines.hooking import is_set, unknown_flags
from moe_router._engines.routers import Routers
from moe_router._engines.sglang_rules import Finish, TopKLayer
from moe_router._router import Router


class CallKind(NamedTuple):
    device: str
    num_experts: int
    bias_by: str = ""
    physical_experts: int = 0  # 0 without a placement
    can_finish: bool = False


class Site(NamedTuple):
    router: Router
    layer: TopKLayer
    formula: formulas.Formula | None


class _Recognised(NamedTuple):
    """Kept on the config, where torch.compile can read it."""

    function: Any
    renormalize: bool
    formula: formulas.Formula | str
    objections: dict[formulas.CustomLayer, str | None]  # the results of its trials


def find_site(routers: Routers, config: Any, kind: CallKind) -> Site | None:
    """Reading the flags costs more than routing a token, so it is redone only when one changes."""
    if torch.compiler.is_compiling():
        return _find_site(routers, config, kind)
    state = id(config), release.read_flags(config), config.correction_bias is None, kind
    remembered = getattr(config, "_moe_site", None)
    if remembered is None or remembered[0] != state:
        remembered = config._moe_site = state, _find_site(routers, config, kind)
    site: Site | None = remembered[1]
    return site


def _find_site(routers: Routers, config: Any, kind: CallKind) -> Site | None:
    layer, formula = read_layer(routers, config, kind)
    router = routers.find(layer)
    if router is None:
        return None
    if kind.can_finish and (whole := finishing(layer, config, kind)) is not None:
        finisher = routers.find(whole, release.FINISHING)
        if finisher is not None:
            return Site(finisher, whole, formula)
    return Site(router, layer, formula)


def count_experts(config: Any, gating: torch.Tensor) -> int:
    formula = recognise(config)
    return (
        formula.count_experts(gating) if isinstance(formula, formulas.Formula) else gating.shape[-1]
    )


def finishing(layer: TopKLayer, config: Any, kind: CallKind) -> TopKLayer | None:
    """The layer with the steps after the pick, unless the capturer needs ids from between them."""
    shared = layer.shared_slots + layer.per_rank_slots
    if shared and kind.physical_experts:
        return None
    scale = config.fused_shared_experts_scaling_factor if layer.shared_slots else None
    packed = release.wants_packed(config) and not (shared or kind.physical_experts)
    finish = Finish(kind.physical_experts, packed, 1.0 if scale is None else scale)
    return layer._replace(finish=finish)


def read_layer(
    routers: Routers, config: Any, kind: CallKind
) -> tuple[TopKLayer, formulas.Formula | None]:
    shared = release.shared_slots(config)
    top_k, left = config.top_k - shared, ""
    unknown = [
        name for name, usual in release.NEW_FLAGS.items() if is_set(getattr(config, name), usual)
    ]
    formula = None if kind.bias_by else _tried_formula(routers, config, kind, top_k)
    if unknown:
        left = unknown_flags(unknown)
    elif shared and release.slots_are_per_rank is None:
        left = "this release does not tell us where its shared experts lie"
    elif isinstance(formula, str):
        left = formula
    formula = formula if isinstance(formula, formulas.Formula) else None
    per_rank = not left and shared and release.slots_are_per_rank(shared)
    layer = TopKLayer(
        device=kind.device,
        num_experts=kind.num_experts,
        top_k=top_k,
        shared_slots=0 if per_rank else shared,
        per_rank_slots=shared if per_rank else 0,
        scoring_func=getattr(config, "scoring_func", "softmax"),
        renormalize=bool(config.renormalize),
        biased=config.correction_bias is not None,
        bias_by=kind.bias_by,
        grouped=bool(config.use_grouped_topk),
        num_expert_group=config.num_expert_group,
        topk_group=config.topk_group,
        factor=config.routed_scaling_factor,
        factor_in_weights=bool(config.apply_routed_scaling_factor_on_output),
        custom=None if formula is None else formula.custom,
        trtllm_routed=kind.device == "cuda"
        and release.runner_is(config, "flashinfer_trtllm_routed"),
        aiter=release.AITER,
        paths_agree=release.PATHS_AGREE,
        left=left,
    )
    # Each of these two has one formula, whatever the flags say.
    if kind.bias_by == "token":
        layer = layer._replace(biased=True, grouped=True)
    elif kind.bias_by == "image":
        renormalize = layer.renormalize and config.top_k > 1
        layer = layer._replace(
            biased=True, grouped=False, scoring_func="sqrtsoftplus", renormalize=renormalize
        )
    if layer.differs_from_sglang():
        routers.warn("applies a softmax layer's correction bias, which SGLang's GPU kernel ignores")
    return layer, formula


def recognise(config: Any) -> formulas.Formula | str | None:
    function = config.custom_routing_function
    if function is None or config.use_grouped_topk:  # which select_experts looks at first
        return None
    known: _Recognised | None = getattr(config, "_moe_function", None)
    # torch.compile cannot compare every kind of function, so it trusts the last eager look.
    if known is None or not (
        torch.compiler.is_compiling()
        or (known.function is function and known.renormalize == config.renormalize)
    ):
        formula = formulas.recognise(function, bool(config.renormalize))
        known = config._moe_function = _Recognised(function, config.renormalize, formula, {})
    return known.formula


def _tried_formula(
    routers: Routers, config: Any, kind: CallKind, top_k: int
) -> formulas.Formula | str | None:
    formula = recognise(config)
    if not isinstance(formula, formulas.Formula) or release.AITER:
        return formula
    known: _Recognised = config._moe_function
    layer = formulas.CustomLayer(kind.device, kind.num_experts, top_k, formula.custom)
    if layer not in known.objections:
        known.objections[layer] = trial.try_formula(
            routers, formula, known.function, layer, known.renormalize
        )
    return known.objections[layer] or formula
