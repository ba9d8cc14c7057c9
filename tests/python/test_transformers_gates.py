"""`patch` with `exact_gate`. test_families.py tries it on every family."""

import copy
import logging

import pytest
import torch

from moe_router import Router
from moe_router.transformers import patch
from support import randn
from tiny_models import (
    GATES,
    assert_same_gradients,
    described,
    loss_of,
    take_gradients,
    tiny_model,
    token_ids,
    with_lora,
)

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_logits_are_the_exact_gates_alone_and_in_a_batch(dtype):
    model = tiny_model("gpt_oss").to(dtype).requires_grad_(False)
    assert patch(model).gates_taken == ()
    patched = patch(model, exact_gate=True)
    assert (patched.gates_taken, patched.gates_left) == (patched.taken, {})
    module, rows = model.get_submodule(patched.taken[0]), randn(70, 32).to(dtype)
    exact = Router(routing=described(model.config)[0], backend="cpu_generic", exact_gate=True)
    for _ in range(2):
        wanted = exact.logits(rows, gate_weight=module.weight, gate_bias=module.bias)
        logits, weights, _ = module(rows)
        assert torch.equal(logits, wanted)
        assert torch.equal(module(rows[33:34])[0], wanted[33:34])
        assert weights.dtype == dtype
        module.weight.data.neg_()  # it is read in place


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_with_exact_gates_trains_like_the_unpatched_one(compiled):
    model = tiny_model("gpt_oss", with_head=True, num_hidden_layers=2)
    loss_of(model).backward()
    wanted = take_gradients(model)
    patch(model, exact_gate=True)
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    loss_of(run).backward()
    assert_same_gradients(take_gradients(model), wanted)


def test_the_log_says_which_gates_were_left_and_why(caplog):
    class Doubled(torch.nn.Linear):
        def forward(self, rows):
            return 2 * super().forward(rows)

    model = tiny_model("afmoe")
    model.layers[2].mlp.router.gate.register_forward_hook(lambda *call: None)
    model.layers[3].mlp.router.gate = Doubled(32, 12)
    with caplog.at_level(logging.INFO, logger="moe_router.transformers"):
        patched = patch(model, exact_gate=True)
        zaya = patch(tiny_model("zaya"), exact_gate=True)
    one, two, three = patched.taken
    assert patched.gates_taken == (one,)
    assert "hooks" in patched.gates_left[two]
    assert "Doubled, and not a plain Linear" in patched.gates_left[three]
    assert f"left layers.{{2}}.mlp.router's gate: {patched.gates_left[two]}" in caplog.messages[0]
    assert (tuple(zaya.gates_left), zaya.gates_taken) == (zaya.taken, ())
    assert "network" in caplog.messages[1]


def test_lora_that_is_added_to_a_gate_later_is_not_skipped():
    model = tiny_model("afmoe", with_head=True)
    unpatched = with_lora(copy.deepcopy(model), target_modules=r".*router\.gate")
    patch(model, exact_gate=True)
    model = with_lora(model, target_modules=r".*router\.gate")
    with pytest.warns(RuntimeWarning, match="changed after patch"):
        torch.testing.assert_close(model(token_ids()).logits, unpatched(token_ids()).logits)


def test_a_router_without_the_gates_operations_keeps_selecting():
    patched = patch(tiny_model("minimax_m2", with_head=True), exact_gate=True, uses=["i64_ids"])
    assert patched.taken == tuple(patched.gates_left) == GATES
    assert len(patched.experts_left) == len(GATES)
