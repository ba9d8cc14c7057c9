"""Routing in plain torch, the way that model code and the engines' native paths write it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

TorchRouter = Callable[[torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]

_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
    "none": lambda logits: logits,
}


def torch_router(routing: Mapping[str, Any]) -> TorchRouter:
    """Gives route(logits, correction_bias) -> (weights, ids) for settings like Router.routing.

    It covers the contract up to Weigh, for finite logits. Its picks come in no order, and
    torch.topk breaks ties as it likes.
    """
    score = _SCORES[routing["scoring_func"]]
    top_k, renormalize = routing["top_k"], routing["renormalize"]
    groups, kept_groups = routing.get("num_expert_group", 1), routing.get("topk_group", 1)
    top2_sum = routing.get("group_score") == "top2_sum" and routing["num_experts"] > groups
    epsilon = routing.get("renormalize_epsilon", 1e-20)
    scale, cap = routing.get("routed_scaling_factor", 1), routing.get("logit_softcap", 0)

    def keep_groups(keys: torch.Tensor) -> torch.Tensor:
        grouped = torch.unflatten(keys, -1, (groups, -1))
        ranks = grouped.topk(2, dim=-1).values.sum(dim=-1) if top2_sum else grouped.amax(dim=-1)
        best = ranks.topk(kept_groups, dim=-1, sorted=False).indices
        dropped = torch.ones_like(ranks, dtype=torch.bool).scatter_(-1, best, False)
        return grouped.masked_fill(dropped.unsqueeze(-1), -torch.inf).flatten(-2)

    def route(logits: torch.Tensor, bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        logits = logits.float()
        scores = score(cap * torch.tanh(logits / cap) if cap else logits)
        keys = scores if bias is None else scores + bias
        if groups > 1:
            keys = keep_groups(keys)
        weights, ids = keys.topk(top_k, dim=-1, sorted=False)
        if bias is not None:
            weights = scores.gather(-1, ids)
        if renormalize:
            weights = weights / (weights.sum(dim=-1, keepdim=True) + epsilon)
        return weights if scale == 1 else weights * scale, ids

    return route
