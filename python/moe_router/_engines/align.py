"""What both engines' moe_align_block_size needs: a router that plans."""

import torch

from moe_router._engines.routers import Routers, Service
from moe_router._router import Router

NAME = "moe_align_block_size"
_MOST_EXPERTS, _LARGEST_BLOCK = 8192, 1024  # of a plan


def find_planner(
    routers: Routers, layer: Service, block_size: int, num_experts: int
) -> Router | None:
    if not (1 <= num_experts <= _MOST_EXPERTS and 1 <= block_size <= _LARGEST_BLOCK):
        routers.report_call_left(
            f"{NAME} has {num_experts} experts in blocks of {block_size}, "
            f"wanted at most {_MOST_EXPERTS} in blocks of at most {_LARGEST_BLOCK}"
        )
        return None
    planner = routers.decide(layer)
    # Logged only now, since many expert kernels never call it.
    routers.once(NAME, lambda: routers.report("a call", [(NAME, planner)]))
    return None if isinstance(planner, str) else planner


def as_slots(ids: torch.Tensor) -> torch.Tensor:
    """The engines' kernels read any integers in flat order, and some all-to-alls give uint32."""
    if ids.dtype == torch.uint32:
        ids = ids.view(torch.int32)
    elif ids.dtype not in (torch.int32, torch.int64):
        ids = ids.int()
    return ids.contiguous() if ids.dim() == 2 and ids.shape[1] else ids.reshape(-1, 1)
