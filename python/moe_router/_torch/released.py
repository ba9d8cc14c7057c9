"""The operators of release 0.1, which its saved graphs name. Both stand for `call`."""

from typing import Any

import torch

from moe_router import _emit
from moe_router._grouped_topk import route as route_groups
from moe_router._torch import entry

_ROUTE_INPUTS = (
    "logits",
    "hidden_states",
    "gate_weight",
    "gate_bias",
    "correction_bias",
    "expert_scale",
    "forced_ids",
    "token_ids",
    "token_to_experts",
    "logical_to_physical",
    "replica_count",
    "num_valid_tokens",
    "padding_mask",
)
_ROUTE = (
    f"route(str settings, {', '.join(f'Tensor? {name}' for name in _ROUTE_INPUTS)}, "
    "bool keep_gate, str emit, bool i64_ids) -> Tensor[]"
)
# The compiler can't make a router as it traces, so moe_router.grouped_topk still uses this one.
_GROUPED_TOPK = (
    "grouped_topk(Tensor scores, int num_expert_group, int topk_group, int topk, bool renormalize, "
    "float routed_scaling_factor, Tensor bias, int scoring_func=0, Tensor? is_padding=None) "
    "-> (Tensor, Tensor)"
)


def _route(settings: str, *arguments: Any) -> list[torch.Tensor]:
    inputs = dict(zip(_ROUTE_INPUTS, arguments, strict=False))
    _keep_gate, emit, i64_ids = arguments[len(inputs) :]
    options = {"i64_ids": 1} if i64_ids else {}
    return list(entry.call("route", settings, inputs, options, _emit.outputs(emit, None)))


def _grouped_topk(
    scores: torch.Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: torch.Tensor,
    scoring_func: int = 0,
    is_padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    rule = (num_expert_group, topk_group, topk, renormalize, routed_scaling_factor, scoring_func)
    return tuple(route_groups(scores, bias, is_padding, rule, entry.call))


def define(library: torch.library.Library) -> None:
    for schema, composite in ((_ROUTE, _route), (_GROUPED_TOPK, _grouped_topk)):
        name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            library.impl(name, composite, key)
