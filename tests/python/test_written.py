"""No output holds what its memory held before."""

import json

import pytest
import torch

from moe_router import Router
from moe_router._torch import private
from support import SMALL, assert_same, randn


def outputs_over(byte, monkeypatch):
    """Every operation's outputs for padded batches, in memory that was full of `byte`."""

    def empty(shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().fill_(byte)
        return tensor

    monkeypatch.setattr(private, "empty_strided_cpu", empty)
    monkeypatch.setenv("MOE_ROUTER_PLUGIN_PATH", f"/nonexistent/{byte}")  # shares no router
    router = Router(routing={**SMALL, "num_fused_shared_experts": 1})
    hidden, weight, expert_map = randn(70, 5), randn(8, 5), torch.arange(9) - 3
    outputs = [router.logits(hidden, gate_weight=weight)]
    for padding in (
        {"num_valid_tokens": torch.tensor(0)},
        {"num_valid_tokens": torch.tensor(3)},
        {"padding_mask": randn(70) > 0},
    ):
        weights, ids, *emitted = router.route(
            hidden_states=hidden,
            gate_weight=weight,
            expert_map=expert_map,
            emit="logical_ids,packed,expert_load,logits,dropped_weight",
            **padding,
        )
        outputs += [weights, ids, *emitted]
        for block_size, empty_slots in ((1, "drop"), (16, "drop"), (16, "first")):
            plan = router.plan(ids, block_size, empty_slots=empty_slots)
            rows = router.permute(hidden, plan)
            assert not rows[plan.num_padded :].any()
            outputs += [*plan, rows, router.combine(rows, weights, plan)]
            # As graphs of release 0.2 call it.
            names = "hidden_states,sorted_slots,slot_rows,num_padded"
            inputs = [hidden, plan.sorted_slots, plan.slot_rows, plan.num_padded]
            settings = json.dumps(router.config)
            outputs += torch.ops.moe_router.call("permute", settings, names, inputs, "", [], "rows")
    return outputs


@pytest.mark.usefixtures("one_thread")
def test_every_element_of_every_output_is_written(monkeypatch):
    assert_same(outputs_over(0x55, monkeypatch), outputs_over(0xFF, monkeypatch))
