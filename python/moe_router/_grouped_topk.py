"""A drop-in for vLLM's fused grouped_topk."""

import functools
from typing import Any

from moe_router import _torch_loader
from moe_router._errors import InvalidArgumentError
from moe_router._router import Array, Router

_SCORING_FUNCS = {0: "none", 1: "sigmoid"}


def grouped_topk(
    scores: Array,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Array,
    scoring_func: int = 0,
) -> tuple[Array, Array]:
    """Returns f32 weights and i32 ids of shape [T, topk], on the device of `scores`.

    A group scores the sum of its best two keys. `scoring_func` is 0 for none and 1 for sigmoid.
    """
    arguments = (
        scores,
        num_expert_group,
        topk_group,
        topk,
        renormalize,
        routed_scaling_factor,
        bias,
        scoring_func,
    )
    outputs = None
    if not _torch_loader.is_compiling() and _is_plain(scores):
        router, inputs = plan(*arguments)
        outputs = router._native.try_route(inputs, None, "", False)
    if outputs is None:
        from moe_router import _torch_ops

        outputs = _torch_ops.grouped_topk(*arguments)
    return outputs[0], outputs[1]


def _is_plain(scores: Any) -> bool:
    """A fake or meta tensor may name a device that is not here, so it gets no router."""
    return not hasattr(scores, "is_meta") or (
        type(scores).__name__ in ("Tensor", "Parameter") and not scores.is_meta
    )


def plan(
    scores: Any,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Any,
    scoring_func: int = 0,
) -> tuple[Router, tuple[object, ...]]:
    """The router for these settings, and its inputs."""
    router = _router(
        getattr(scores, "device", "cpu"),
        num_experts(scores),
        topk,
        num_expert_group,
        topk_group,
        renormalize,
        routed_scaling_factor,
        scoring_func,
    )
    return router, (scores, None, None, None, bias) + (None,) * 9


def num_experts(scores: Any) -> int:
    shape = getattr(scores, "shape", None)
    if shape is None:
        raise TypeError(
            f"scores is of type {type(scores).__name__}, wanted a NumPy array or a torch tensor"
        )
    if len(shape) != 2:
        raise InvalidArgumentError(f"scores has shape {tuple(shape)}, wanted [tokens, experts]")
    return int(shape[1])


def routing(
    experts: int,
    topk: int,
    num_expert_group: int,
    topk_group: int,
    renormalize: bool,
    routed_scaling_factor: float,
    scoring_func: int,
) -> dict[str, object]:
    if scoring_func not in _SCORING_FUNCS:
        raise InvalidArgumentError(
            f"scoring_func is {scoring_func!r}, wanted 0 (none) or 1 (sigmoid)"
        )
    return {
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


@functools.cache
def _router(device: object, *settings: Any) -> Router:
    return Router(routing=routing(*settings), device=str(device), uses=[])
