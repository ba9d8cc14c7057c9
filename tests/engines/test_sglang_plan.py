"""Our plan in the place of SGLang's moe_align_block_size, and under its Triton expert kernel."""

from functools import partial

import pytest
import torch
import triton.language as tl
from engine_support import EXPERT_KERNEL, expert_case, expert_products, launches, since
from sglang.kernels.ops.moe.fused_moe_triton_kernels import invoke_fused_moe_kernel
from sglang.kernels.ops.moe.moe_align_small_numel import moe_align_small_numel
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

pytestmark = pytest.mark.usefixtures("sglang_worker")


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("drop", [False, True])
def test_sglangs_expert_kernel_computes_every_slot_of_our_plan(tokens, mapped, drop, our_calls):
    hidden, matrices, weights, ids = expert_case(tokens=tokens)
    if mapped:  # as SGLang's dispatcher does, before it aligns
        ids = torch.tensor([2, -1, 0, -1, 3, 1, -1], dtype=torch.int32)[ids.long()]
    plan = fused_moe.moe_align_block_size(ids, 16, 6, drop)
    output = torch.full((*ids.shape, 16), torch.nan)
    invoke_fused_moe_kernel(
        *(hidden, matrices, None, output, None, None, None, weights, ids, *plan),
        *(True, ids.shape[1]),
        compute_type=tl.float32,
        **EXPERT_KERNEL,
    )
    expected = expert_products(hidden, matrices, weights, ids)
    if drop:
        expected[ids < 0] = torch.nan  # never written
    torch.testing.assert_close(output, expected, equal_nan=True)
    assert len(our_calls) == 1


@pytest.mark.parametrize(("tokens", "block"), [(1, 16), (7, 3), (16, 4)])
@pytest.mark.parametrize("count", [False, pytest.param(True, marks=since("sglang", 0, 5, 23))])
def test_the_plan_is_that_of_sglangs_stable_kernel(tokens, block, count):
    ids = expert_case(tokens=tokens)[3]
    ours = fused_moe.moe_align_block_size(
        ids, block, 6, **({"return_inactive_prefix_count": True} if count else {})
    )
    slots, experts, counts = theirs = [torch.empty_like(each) for each in ours]
    moe_align_small_numel(
        ids, 7, block, *theirs, **({"write_inactive_prefix_count": True} if count else {})
    )
    rows = counts[0]
    assert torch.equal(ours[2], counts) and len(counts) == 1 + count and len(slots) % 4 == 0
    assert torch.equal(ours[0][:rows], slots[:rows]) and (ours[0][rows:] == ids.numel()).all()
    blocks = rows // block
    assert torch.equal(ours[1][:blocks], experts[:blocks]) and (ours[1][blocks:] == -1).all()


@since("sglang", 0, 5, 23)
def test_marlins_count_of_empty_blocks_takes_no_further_launch():
    align = partial(fused_moe.moe_align_block_size, expert_case()[3], 4, 6)
    assert launches(partial(align, return_inactive_prefix_count=True)) == ["moe_router"]
