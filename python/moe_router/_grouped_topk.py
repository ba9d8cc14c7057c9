"""A drop-in for vLLM's fused grouped_topk."""

from typing import Any, TypeVar

from moe_router import _emit, _grouped_settings, _open, _torch

Array = TypeVar("Array")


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
    outputs = None
    if not _torch.is_compiling() and _is_plain(scores):
        settings = _grouped_settings.settings(scores, is_padding is not None, rule)
        inputs = {"logits": scores, "correction_bias": bias, "padding_mask": is_padding}
        router = _open.router_of_graphs(settings, None)
        outputs = router.try_call("route", inputs, {}, _emit.WEIGHTS_AND_IDS, None)
    if outputs is None:
        from moe_router._torch import entry

        outputs = entry.grouped_topk(scores, *rule[:-1], bias, scoring_func, is_padding)
    return outputs[0], outputs[1]


def _is_plain(scores: Any) -> bool:
    """A fake or meta tensor may name a device that is not here, so it gets no router."""
    return not hasattr(scores, "is_meta") or (
        type(scores).__name__ in ("Tensor", "Parameter") and not scores.is_meta
    )
