"""The gradient of the weights with respect to the logits and expert_scale, in torch operations.

A slot's weight is its share times routed_scaling_factor and expert_scale. The share is its score,
over the picks' sum if renormalizing. Below, z is a cleaned and capped logit, and h a share's
gradient. Each rule gives the shares and z's gradient.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Routing: TypeAlias = Mapping[str, Any]

_LOWEST = torch.finfo(torch.float32).min
_LARGEST_SCALE = 1e4
_LARGEST_GIVEN_SCORE = 1e30


class Picks(NamedTuple):
    ids: Tensor  # [T, k]: logical, and -1 in an empty slot
    may_repeat: bool


def backward(
    routing: Routing,
    logits: Tensor,
    picks: Picks,
    of_slots: Tensor,
    expert_scale: Tensor | None,
    wanted: set[str],
) -> dict[str, Tensor]:
    """`of_slots` is [T, k + n]. Gives the gradients of "logits" and, if wanted, "expert_scale"."""
    experts, k = routing["num_experts"], routing["top_k"]
    factor, shared = routing["routed_scaling_factor"], routing["shared_weight_func"]
    live, columns = picks.ids >= 0, picks.ids.clamp(min=0).long()
    h = unscaled = torch.where(live, of_slots.narrow(1, 0, k), 0) * factor
    if expert_scale is not None:
        scale = expert_scale.float().nan_to_num(0).clamp(-_LARGEST_SCALE, _LARGEST_SCALE)
        h = h * scale[columns]

    scoring = routing["scoring_func"]
    if scoring == "sparsemixer" or (scoring == "softmax" and not routing["renormalize"]):
        whole = _Cleaned(routing, logits[:, :experts])
        if scoring == "softmax":
            shares, dz = _softmax_of_all(whole.z, columns, h, picks.may_repeat)
        else:
            shares, dz = _sparsemixer(whole.z, columns, live, h, routing["jitter_epsilon"])
        of_logits = whole.backward(dz)
    else:
        terms, width = columns, experts
        if shared == "joint":  # the shared slots are further terms of the sum
            width = logits.shape[1]
            more = torch.arange(experts, width, device=logits.device).expand(logits.shape[0], -1)
            terms, live = torch.cat([columns, more], dim=1), torch.cat([live, more >= 0], dim=1)
            h = torch.cat([h, of_slots[:, k:] * factor], dim=1)
        picked = _Cleaned(routing, logits.gather(1, terms))
        rule = _given_scores if scoring == "none" else _scores_of_picks
        shares, dz = rule(routing, picked.z, live, h)
        of_logits = _spread(picked.backward(dz), terms, width, picks.may_repeat, logits.dtype)

    if shared == "sigmoid":
        own = _Cleaned(routing, logits[:, experts:])
        dz = (
            of_slots[:, k:] * routing["shared_expert_weight"] * own.z.sigmoid() * (-own.z).sigmoid()
        )
        of_logits = torch.cat([of_logits, own.backward(dz).to(of_logits.dtype)], dim=1)

    found = {"logits": of_logits}
    if expert_scale is not None and "expert_scale" in wanted:
        by_expert = _spread(unscaled * shares[:, :k], columns, experts, picks.may_repeat).sum(dim=0)
        found["expert_scale"] = torch.where(
            expert_scale.float().abs() <= _LARGEST_SCALE, by_expert, 0
        )
    return found


class _Cleaned:
    """Logits after cleaning and the soft cap. One that was not finite gets no gradient."""

    def __init__(self, routing: Routing, logits: Tensor) -> None:
        logits = logits.float()
        self.z = logits.nan_to_num(_LOWEST)
        self._finite = self.z == logits
        self._tanh = None
        if cap := routing["logit_softcap"]:
            self._tanh = (self.z / cap).tanh()
            self.z = cap * self._tanh

    def backward(self, dz: Tensor) -> Tensor:
        if self._tanh is not None:
            dz = dz * (1 - self._tanh.square())
        return torch.where(self._finite, dz, 0)


def _scores_of_picks(routing: Routing, z: Tensor, live: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """In logarithms, so that the ratios of tiny scores survive. `slope` is that of log(score)."""
    scoring, epsilon = routing["scoring_func"], routing["renormalize_epsilon"]
    slope: Tensor | int
    if scoring == "sigmoid":
        logs, slope = functional.logsigmoid(z), (-z).sigmoid()
    elif scoring == "sqrtsoftplus":
        held = z.clamp(min=-20)  # below that, softplus is exp
        softplus = functional.softplus(held)
        logs, slope = (softplus.log() + (z - held)) / 2, held.sigmoid() / softplus / 2
    else:
        logs, slope = z - torch.where(live, z, _LOWEST).amax(dim=1, keepdim=True), 1
    logs = torch.where(live, logs, -math.inf)
    if not routing["renormalize"]:
        shares = logs.exp()
        return shares, h * shares * slope

    # Epsilon is one more term of the sum. In a row with no picks it takes all.
    log_epsilon = math.log(epsilon) if epsilon else -math.inf
    last = torch.zeros_like(z[:, :1]).masked_fill(live.any(dim=1, keepdim=True), log_epsilon)
    all_shares = torch.cat([logs, last], dim=1).softmax(dim=1)
    shares = all_shares[:, :-1]
    mean = (h * shares).sum(dim=1, keepdim=True)
    dz = shares * (h - mean) * slope
    if scoring == "softmax":  # the highest pick also sets the scale against epsilon
        highest = logs == 0
        ties = highest.sum(dim=1, keepdim=True).clamp(min=1)
        dz = dz - highest * (mean * all_shares[:, -1:] / ties)
    return shares, dz


def _given_scores(routing: Routing, z: Tensor, live: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    scores = torch.where(live, z.clamp(0, _LARGEST_GIVEN_SCORE), 0)
    inside = live & (scores == z)
    if not routing["renormalize"]:
        return scores, torch.where(inside, h, 0)
    total = scores.sum(dim=1, keepdim=True) + routing["renormalize_epsilon"]
    total = torch.where(total > 0, total, math.inf)  # a sum of 0 gives weights of 0
    shares = scores / total
    return shares, torch.where(inside, (h - (h * shares).sum(dim=1, keepdim=True)) / total, 0)


def _softmax_of_all(
    z: Tensor, columns: Tensor, h: Tensor, may_repeat: bool
) -> tuple[Tensor, Tensor]:
    scores = z.softmax(dim=1)
    shares = scores.gather(1, columns)
    pull = h * shares
    of_picks = _spread(pull, columns, z.shape[1], may_repeat)
    return shares, of_picks - scores * pull.sum(dim=1, keepdim=True)


def _sparsemixer(
    z: Tensor, columns: Tensor, live: Tensor, h: Tensor, jitter: float
) -> tuple[Tensor, Tensor]:
    """Each of the two picks has a softmax over the experts near it. The masks are constants."""
    is_first = torch.arange(z.shape[1], device=z.device) == columns[:, :1]
    slots = []
    for slot, taken in enumerate((torch.zeros_like(is_first), is_first & live[:, :1])):
        column = columns[:, slot : slot + 1]
        own = z.gather(1, column)
        far = (own - z) / torch.maximum(z.abs(), own) > 2 * jitter
        counted = ~taken.gather(1, column)
        near = torch.where((far | taken) & counted, -math.inf, z)
        share, dz = _softmax_of_all(near, column, h[:, slot : slot + 1] * counted, False)
        slots.append((share * counted, dz))
    return torch.cat([share for share, _ in slots], dim=1), slots[0][1] + slots[1][1]


def _spread(
    values: Tensor,
    columns: Tensor,
    width: int,
    may_repeat: bool,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """[T, width], with each value added to its column."""
    if may_repeat:
        # A GPU scatters in no fixed order. So a column's first slot brings the whole sum.
        same = columns.unsqueeze(2) == columns.unsqueeze(1)
        sums = torch.where(same, values.unsqueeze(1), 0).sum(dim=2)
        values = torch.where(same.tril(-1).any(dim=2), 0, sums)
    values = values.to(dtype)
    return values.new_zeros(values.shape[0], width).scatter_add_(1, columns, values)
