"""A layer's experts by plan, permute, torch's grouped GEMMs and combine, with gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.integrations import moe

from moe_router import Plan, Router
from moe_router._torch import private

OPERATIONS = ("plan", "permute", "combine")
_CPU_HAS_GROUPED_MM = torch.__version__ >= "2.11"  # for any alignment of the weights
_COMPILES_GROUPED_MM = torch.__version__ >= "2.16"  # in any type, not only bf16


def run_grouped(
    router: Router, experts: Any, hidden_states: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    # Each product empties the caches, so all that can be looked up before the first one is.
    up_name = up_projection(experts)
    up, down = getattr(experts, up_name), experts.down_proj
    if not experts.is_transposed:
        up, down = up.mT, down.mT
    multiply = _grouped_mm(down)
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    bare = not (experts.has_bias or getattr(experts, "_is_expert_parallel", False))
    normed = getattr(experts, "has_post_expert_norm", False)

    plan = router.plan(ids, num_experts=len(down))
    ends = plan.offsets[1:]
    rows = router.permute(hidden_states, plan)
    rows = multiply(rows if rows.dtype is up.dtype else rows.to(up.dtype), up, offs=ends)
    rows = activate(rows if bare else _finish(experts, up_name, rows, plan))
    rows = multiply(rows if rows.dtype is down.dtype else rows.to(down.dtype), down, offs=ends)
    rows = rows if bare else _finish(experts, "down_proj", rows, plan)
    if normed:
        rows = experts._apply_post_expert_norm(rows, _row_experts(plan))
    output: Tensor = router.combine(rows, weights, plan)
    return output if output.dtype is hidden_states.dtype else output.to(hidden_states.dtype)


def _grouped_mm(down: Tensor) -> Any:
    """transformers' wrapper knows where torch lacks the grouped product, but it slows decode.

    Eagerly that is its checks. Compiled, it loops in Python for any type but bf16.
    """
    if any(size * down.element_size() % 16 for size in down.shape[1:]):
        return torch.ops.transformers.grouped_mm_fallback  # torch's wants multiples of 16 bytes
    is_direct = not is_compiling() or (_COMPILES_GROUPED_MM and not torch.is_grad_enabled())
    return (
        private.grouped_mm if is_direct and _CPU_HAS_GROUPED_MM and down.is_cpu else moe._grouped_mm
    )


def up_projection(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _finish(experts: Any, projection: str, rows: Tensor, plan: Plan) -> Tensor:
    if experts.has_bias:
        rows = rows + getattr(experts, f"{projection}_bias")[_row_experts(plan)]
    if getattr(experts, "_is_expert_parallel", False):
        # Other ranks' slots leave a tail of rows that the product writes in neither direction.
        rows = rows.masked_fill(plan.block_experts[:, None] < 0, 0)
    return rows


def _row_experts(plan: Plan) -> Any:
    return plan.block_experts.long().clamp(min=0)
