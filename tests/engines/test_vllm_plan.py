"""Our plan in the place of vLLM's moe_align_block_size, and under its Triton expert kernel."""

import pytest
import torch
import triton.language as tl
from engine_support import EXPERT_KERNEL, expert_case, expert_products
from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

from moe_router._engines import vllm_hooks

pytestmark = pytest.mark.usefixtures("vllm_config")

EXPERT_MAP = torch.tensor([2, -1, 0, -1, 3, 1], dtype=torch.int32)


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("other_ranks", ["none", "labelled", "dropped"])
def test_vllms_expert_kernel_computes_every_slot_of_our_plan(tokens, other_ranks, our_calls):
    hidden, matrices, weights, ids = expert_case(tokens=tokens)
    expert_map = None if other_ranks == "none" else EXPERT_MAP
    plan = moe_align_block_size(
        ids, 16, 6, expert_map, ignore_invalid_experts=other_ranks == "dropped"
    )
    local = ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids.long()])
    output = torch.full((*ids.shape, 16), torch.nan)
    invoke_fused_moe_triton_kernel(
        *(hidden, matrices, output, None, None, weights, *plan, True, ids.shape[1]),
        compute_type=tl.float32,
        **EXPERT_KERNEL,
    )
    expected = expert_products(hidden, matrices, weights, local)
    expected[(local if other_ranks == "dropped" else ids) < 0] = torch.nan  # never written
    torch.testing.assert_close(output, expected, equal_nan=True)
    assert len(our_calls) == 1


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32, torch.int16])
def test_the_buffers_hold_what_vllm_documents(dtype):
    ids = torch.tensor([[2, 0], [-1, 2], [7, 2]]).to(dtype)
    slots, experts, padded, scatter = moe_align_block_size(ids, 2, 4, return_scatter_idx=True)
    assert slots.tolist() == [1, 6, 0, 3, 5, 6, 6, 6, 6, 6]
    assert experts.tolist() == [0, 2, 2, -1, -1] and padded.tolist() == [6]
    assert scatter.flatten().tolist() == [0, 1, -1, 3, -1, 5]


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(("tokens", "experts", "block"), [(0, 8, 16), (3, 2000, 48), (70, 5, 48)])
def test_every_length_that_vllm_allocates_is_filled(pad, tokens, experts, block):
    ids = torch.arange(tokens * 2, dtype=torch.int32).view(tokens, 2) % experts
    slots, blocks, padded = moe_align_block_size(ids, block, experts, pad_sorted_ids=pad)
    assert slots[slots != ids.numel()].sort().values.tolist() == list(range(ids.numel()))
    assert (blocks >= 0).sum() * block == padded


def test_the_plan_is_logged_once_when_vllm_first_asks_for_it(caplog, monkeypatch):
    monkeypatch.setattr(vllm_hooks._routers, "_said", set())
    for _ in range(2):
        moe_align_block_size(torch.zeros(3, 2, dtype=torch.int32), 4, 4)
    (record,) = set(caplog.records)
    assert "took moe_align_block_size for <plan, cpu_" in record.getMessage()
