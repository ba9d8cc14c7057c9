"""The contract's weights in plain float64 torch, for autograd to differentiate."""

import torch
from torch.nn import functional

SCORES = {
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda z: functional.softplus(z, threshold=50).sqrt(),
    "softmax": lambda z: z.softmax(dim=1),
    "none": lambda z: z.clamp(0, 1e30),
}


def sparsemixer(z, ids, jitter):
    shares, taken = [], torch.zeros_like(z, dtype=torch.bool)
    for id_ in ids.unsqueeze(2).unbind(1):
        column, held = id_.clamp(min=0), z.detach().float()
        own = held.gather(1, column)
        far = (own - held) / torch.maximum(held.abs(), own) > 2 * jitter
        shares.append(z.masked_fill(far | taken, -1e300).softmax(dim=1).gather(1, column))
        shares[-1] = shares[-1] * ~taken.gather(1, column)
        taken = taken | (torch.arange(z.shape[1]) == id_)
    return torch.cat(shares, dim=1)


def plain_weights(routing, logits, ids, expert_scale=None):
    """Each slot's weight at the logical `ids`, before placement, a map or padding empties any."""
    experts, scoring = routing["num_experts"], routing["scoring_func"]
    shared, cap = routing.get("shared_weight_func", "constant"), routing["logit_softcap"]
    z = cap * torch.tanh(logits / cap) if cap else logits
    z, of_shared = z[:, :experts], z[:, experts:].sigmoid()
    live, columns = ids >= 0, ids.clamp(min=0).long()
    if scoring == "sparsemixer":
        scores = sparsemixer(z, ids.long(), routing["jitter_epsilon"])
    elif scoring == "softmax" and routing["renormalize"]:
        picked = z.gather(1, columns).masked_fill(~live, -1e300)
        scores = (picked - picked.amax(dim=1, keepdim=True)).exp()
    else:
        scores = SCORES[scoring](z).gather(1, columns)
    scores = scores * live
    if shared == "joint":
        scores = torch.cat([scores, of_shared], dim=1)
    if routing["renormalize"]:
        total = scores.sum(dim=1, keepdim=True) + routing["renormalize_epsilon"]
        scores = scores / total.masked_fill(total == 0, torch.inf)
    weights = scores * routing["routed_scaling_factor"]
    routed, joint = weights[:, : ids.shape[1]], weights[:, ids.shape[1] :]
    if expert_scale is not None:
        routed = routed * expert_scale[columns]
    if shared == "constant":
        of_shared = z.new_ones(len(z), routing["num_fused_shared_experts"])
    rest = joint if shared == "joint" else of_shared * routing["shared_expert_weight"]
    return torch.cat([routed, rest], dim=1)
