"""Holds the less usual routing rules to the real routers of the models that they are for."""

import copy

import pytest
import torch
from transformers.models.phimoe.modeling_phimoe import sparsemixer

from moe_router import Router, UnsupportedError
from moe_router.transformers import patch, record, replay
from support import randn
from tiny_models import (
    EXPERTS,
    TOP_K,
    assert_same_gradients,
    described,
    loss_of,
    take_gradients,
    tiny_model,
    token_ids,
)

pytestmark = pytest.mark.usefixtures("one_thread")

ROWS = 2000


def first(model, ending):
    return next(each for each in model.modules() if type(each).__name__.endswith(ending))


def router_of(model, **changes):
    return Router(routing=described(model.config, 3)[0] | changes)


def dense(weights, ids, experts=EXPERTS):
    """A weight for every expert, since the order within a row is not part of a rule."""
    return weights.new_zeros(len(ids), experts).scatter(1, ids.long(), weights)


def assert_same_weights(found, wanted, inputs):
    """In value, and in the gradient that they send to `inputs`."""
    torch.testing.assert_close(found, wanted, rtol=2e-5, atol=1e-7)
    direction = randn(*wanted.shape, seed=9)
    gradients = [
        torch.autograd.grad(each, inputs, direction, retain_graph=True) for each in (found, wanted)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", ["kolibri1", "kolibri1_1"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_a_bias_on_the_logits_is_kolibris_rule(model_type, renormalize):
    model = tiny_model(model_type, norm_topk_prob=renormalize)
    real, hidden = first(model, "Router"), (3 * randn(ROWS, 32)).requires_grad_()
    bias = real.e_score_correction_bias.normal_()
    logits, *wanted = real(hidden)
    found = router_of(model).route(logits, correction_bias=bias)
    assert_same_weights(dense(*found), dense(*wanted), hidden)
    on_scores = router_of(model, bias_target="scores").route(logits, correction_bias=bias)
    assert not torch.equal(on_scores[1], found[1])


@pytest.mark.parametrize("jitter", [0.0, 0.01, 0.3])
@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (5, 0.1), (-5, 0.1), (0, 30)])
def test_sparsemixer_is_phis_rule(jitter, mean, spread):
    logits = (mean + spread * randn(ROWS, EXPERTS)).requires_grad_()
    weights, ids = sparsemixer(logits, jitter, training=False)
    found = router_of(tiny_model("phimoe", router_jitter_noise=jitter)).route(logits)
    assert torch.equal(found[1].long(), ids)
    assert_same_weights(found[0], weights, logits)


@pytest.mark.parametrize("shift", [0.0, -12.0, -100.0])
def test_joint_shared_weights_are_inklings_rule_however_small_the_scores(shift):
    model = tiny_model("inkling_mm_model")
    real, hidden = first(model, "Router"), randn(ROWS, 32)
    with torch.no_grad():
        real.weight[:, 0], hidden[:, 0] = 1, shift
        # Far down the scores are all 0, and only the bias picks.
        real.e_score_correction_bias.normal_(std=0.1 if shift < -50 else 0.1 * torch.e**shift)
    _, weights, ids, shared = real(hidden.requires_grad_())
    logits = hidden @ real.weight.T
    ours, our_ids = router_of(model).route(logits, correction_bias=real.e_score_correction_bias)
    found = dense(ours * real.global_scale, our_ids, len(real.weight))
    assert_same_weights(found, torch.cat([dense(weights, ids), shared], 1), hidden)


def test_a_sigmoid_shared_weight_is_qwens_shared_gate():
    model = tiny_model("qwen3_5_moe")
    block, hidden = first(model, "SparseMoeBlock"), randn(ROWS, 32).requires_grad_()
    torch.nn.init.normal_(block.shared_expert_gate.weight, std=0.3)
    router = router_of(model, num_fused_shared_experts=1, shared_weight_func="sigmoid")
    gate = torch.cat([block.gate.weight, block.shared_expert_gate.weight])
    weights, ids = router.route(hidden @ gate.T, ids_dtype=torch.int64)
    routed = block.experts(hidden, ids[:, :TOP_K], weights[:, :TOP_K])
    found = routed + weights[:, TOP_K:] * block.shared_expert(hidden)
    torch.testing.assert_close(found, block(hidden[None])[0])
    assert (ids[:, TOP_K] == EXPERTS).all()


def test_an_expert_map_and_its_dropped_weight_are_longcats_zero_experts(no_grad):
    model = tiny_model("longcat_flash")
    block, hidden = first(model, "FlashMoE"), randn(ROWS, 32)
    weights, ids, dropped = Router(routing=described(model.config)[0] | {"padding_id": 0}).route(
        block.router(hidden)[0],
        correction_bias=block.router.e_score_correction_bias,
        expert_map=torch.tensor([*range(EXPERTS), -1, -1]),
        emit="dropped_weight",
        ids_dtype=torch.int64,
    )
    assert dropped.any()
    found = block.experts(hidden, ids, weights) + dropped[:, None] * hidden
    torch.testing.assert_close(found, block(hidden))


def test_an_expert_map_is_zayas_skip(no_grad):
    model = tiny_model("zaya")
    real = first(model, "ZayaRouter")
    logits, *_ = real(randn(1, ROWS, 32))
    real.balancing_biases.copy_(-logits.softmax(-1).mean(0))
    _, weights, ids, _ = real(randn(1, ROWS, 32))
    found = router_of(model, padding_id=0).route(
        logits,
        correction_bias=real.balancing_biases,
        expert_map=torch.tensor([*range(EXPERTS), -1]),
        ids_dtype=torch.int64,
    )
    assert 0 < (weights == 0).sum() < ROWS
    torch.testing.assert_close(found, (weights, ids))


def test_a_bias_index_gives_each_row_deepseek_v4s_router_with_its_own_bias(no_grad):
    model = tiny_model("deepseek_v4")
    real, hidden = first(model, "TopKRouter"), randn(ROWS, 32)
    biases, index = randn(2, EXPERTS, seed=1), torch.arange(ROWS) % 3 // 2
    found = router_of(model).route(real(hidden)[0], correction_bias=biases, bias_index=index)
    for row, bias in enumerate(biases):
        real.e_score_correction_bias.copy_(bias)
        wanted = dense(*real(hidden)[1:])
        torch.testing.assert_close(dense(*found)[index == row], wanted[index == row])


def test_a_forced_mask_chooses_between_deepseek_v4s_two_routers(no_grad):
    model = tiny_model("deepseek_v4")
    scored, hashed = first(model, "TopKRouter"), first(model, "HashRouter")
    hashed.weight.copy_(scored.weight)
    hidden, tokens, is_text = randn(ROWS, 32), token_ids(1, ROWS)[0], torch.arange(ROWS) % 3 > 0
    logits, *by_score = scored(hidden)
    found = router_of(model).route(
        logits,
        correction_bias=scored.e_score_correction_bias,
        token_ids=tokens,
        token_to_experts=hashed.tid2eid,
        forced_mask=is_text,
    )
    wanted = torch.where(is_text[:, None], dense(*hashed(hidden, tokens)[1:]), dense(*by_score))
    torch.testing.assert_close(dense(*found), wanted)


def test_phi_in_training_mode_runs_its_own_random_rule():
    model = tiny_model("phimoe", with_head=True, input_jitter_noise=0.0).train()
    unpatched = copy.deepcopy(model)
    state = torch.get_rng_state()
    assert len(patch(model).taken) == 4
    assert torch.equal(torch.get_rng_state(), state)
    assert all(each.training for each in model.modules())
    for each in (model, unpatched):
        torch.manual_seed(0)
        loss_of(each).backward()
    assert_same_gradients(take_gradients(model), take_gradients(unpatched))
    assert loss_of(model) != loss_of(model)


def test_phi_is_neither_recorded_nor_replayed_in_training_mode():
    model = tiny_model("phimoe", with_head=True)
    patch(model)
    with record(model) as routes:
        loss_of(model)
    for block in (lambda: record(model), lambda: replay(model, routes)):
        model.eval()
        with pytest.raises(UnsupportedError, match="training mode"), block():
            loss_of(model.train())
        with pytest.raises(UnsupportedError, match="training mode"), block():
            pytest.fail("the block was entered")
