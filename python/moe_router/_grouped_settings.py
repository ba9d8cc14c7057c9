"""The arguments of vLLM's grouped_topk as a router's settings."""

import functools
import json
from typing import Any, TypeAlias

from moe_router import _config, _open
from moe_router._errors import InvalidArgumentError

# num_expert_group, topk_group, topk, renormalize, routed_scaling_factor, scoring_func
Rule: TypeAlias = tuple[int, int, int, bool, float, int]

_SCORING_FUNCS = {0: "none", 1: "sigmoid"}


def settings(scores: Any, padded: bool, rule: Rule) -> str:
    shape = getattr(scores, "shape", None)
    if shape is None:
        raise TypeError(
            f"scores is of type {type(scores).__name__}, wanted a NumPy array or a torch tensor"
        )
    if len(shape) < 2:
        raise InvalidArgumentError(f"scores has shape {tuple(shape)}, wanted [tokens, experts]")
    return _settings(getattr(scores, "device", "cpu"), int(shape[-1]), padded, rule)


@functools.cache
def _settings(device: object, experts: int, padded: bool, rule: Rule) -> str:
    num_expert_group, topk_group, topk, renormalize, routed_scaling_factor, scoring_func = rule
    if scoring_func not in _SCORING_FUNCS:
        raise InvalidArgumentError(
            f"scoring_func is {scoring_func!r}, wanted 0 (none) or 1 (sigmoid)"
        )
    routing = {
        "num_experts": experts,
        "top_k": topk,
        "scoring_func": _SCORING_FUNCS[scoring_func],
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
