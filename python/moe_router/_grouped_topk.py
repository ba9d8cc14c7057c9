"""A drop-in for vLLM's fused grouped_topk."""

import functools
import json
import sys
from typing import Any, TypeAlias, TypeVar

from moe_router import _config, _emit, _open, _torch
from moe_router._errors import InvalidArgumentError

Array = TypeVar("Array")
# num_expert_group, topk_group, topk, renormalize, routed_scaling_factor, scoring_func
_Rule: TypeAlias = tuple[int, int, int, bool, float, int]

_SCORING = {
    # With the bias on the "logits", a key is score + bias also where the score is negative.
    0: {"scoring_func": "none", "bias_target": "logits"},
    1: {"scoring_func": "sigmoid"},
}


def grouped_topk(
    scores: Array,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Array,
    scoring_func: int = 0,
    is_padding: Array | None = None,
) -> tuple[Array, Array]:
    """Returns f32 weights and i32 ids of shape [T, topk], on the device of `scores`.

    A group scores the sum of its best two keys. `scoring_func` is 0 for none and 1 for sigmoid.
    Rows that `is_padding` marks get weights of 0 and ids of -1.
    """
    rule = (num_expert_group, topk_group, topk, renormalize, routed_scaling_factor, scoring_func)
    if not _torch.is_compiling() and _is_plain(scores):
        outputs: tuple[Array, Array] | None = route(scores, bias, is_padding, rule, _try_call)
        if outputs is not None:
            return outputs
    import torch

    operator = torch.ops.moe_router.grouped_topk.default
    weights, ids = operator(scores, *rule[:-1], bias, scoring_func, is_padding)
    return weights, ids


def route(scores: Any, bias: Any, is_padding: Any, rule: _Rule, call: Any) -> Any:
    """Gives (weights, ids), or None where `call` does."""
    shape = getattr(scores, "shape", None)
    if shape is None:
        raise TypeError(
            f"scores is of type {type(scores).__name__}, wanted a NumPy array or a torch tensor"
        )
    if len(shape) < 2:
        raise InvalidArgumentError(f"scores has shape {tuple(shape)}, wanted [tokens, experts]")
    device = getattr(scores, "device", "cpu")
    settings = _settings(device, int(shape[-1]), is_padding is not None, rule)
    inputs = {"logits": scores, "correction_bias": bias, "padding_mask": is_padding}
    outputs = call("route", settings, inputs, {}, _emit.WEIGHTS_AND_IDS)
    if outputs is None or rule[-1] != 0:
        return outputs
    weights, ids = outputs
    # A negative score weighs 0 so far. Only an eager call on a CPU can look without waiting.
    if call is _try_call and str(device) == "cpu" and (weights.all() or scores.min() >= 0):
        return outputs
    return _weigh_negative_scores(scores, weights, ids, *rule[3:5]), ids


def _try_call(operation: str, settings: str, inputs: Any, options: Any, outputs: Any) -> Any:
    return _open.router_of_graphs(settings, None).try_call(
        operation, inputs, options, outputs, None
    )


def _is_plain(scores: Any) -> bool:
    """A fake or meta tensor may name a device that is not here, so it gets no router."""
    return not hasattr(scores, "is_meta") or (
        type(scores).__name__ in ("Tensor", "Parameter") and not scores.is_meta
    )


def _weigh_negative_scores(
    scores: Any, weights: Any, ids: Any, renormalize: bool, factor: float
) -> Any:
    """vLLM keeps a score's sign, where the routing contract holds it to 0."""
    if hasattr(scores, "gather"):
        library, picked = sys.modules["torch"], scores.gather(-1, ids.clamp(min=0).long()).float()
    else:
        library = sys.modules["numpy"]
        picked = library.take_along_axis(scores, ids, -1).astype("float32")
    picked = library.where((ids >= 0) & library.isfinite(picked), picked, 0)
    negative = (picked < 0).any(-1)[..., None]
    if renormalize:
        picked = picked / library.where(negative, picked.sum(-1)[..., None] + 1e-20, 1)
    return library.where(negative, picked * float(factor), weights)


@functools.cache
def _settings(device: object, experts: int, padded: bool, rule: _Rule) -> str:
    num_expert_group, topk_group, topk, renormalize, routed_scaling_factor, scoring_func = rule
    if scoring_func not in _SCORING:
        raise InvalidArgumentError(
            f"scoring_func is {scoring_func!r}, wanted 0 (none) or 1 (sigmoid)"
        )
    routing = {
        **_SCORING[scoring_func],
        "num_experts": experts,
        "top_k": topk,
        "renormalize": bool(renormalize),
        "use_correction_bias": True,
        "num_expert_group": num_expert_group,
        "topk_group": topk_group,
        "group_score": "top2_sum",
        "routed_scaling_factor": routed_scaling_factor,
    }
    config = {
        "routing": routing,
        "device": None if str(device) == "meta" else str(device),
        "uses": ["padding_mask"] if padded else [],
    }
    return _open.settings_of(json.loads(_config.load(None, config).describe())["config"])
