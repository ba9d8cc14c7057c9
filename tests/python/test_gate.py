"""The gate: read in place, prepared, alone and exact, also on a backend of ABI 1.0."""

import copy
import pickle

import pytest
import torch

from moe_router import InvalidArgumentError, Router, UnsupportedError
from support import SMALL, assert_same, randn, run_python


@pytest.fixture(params=["in place", "copied"])
def router(request, array, older):
    router = Router(older if request.param == "copied" else {"routing": SMALL})
    assert router.serves("gate_in_place") == (request.param == "in place")
    return router


def test_a_prepared_gate_is_a_snapshot_until_it_is_refreshed(array, router):
    hidden, weight, bias = randn(5, 24), randn(8, 24), randn(8)
    gate = router.prepare_gate(array(weight), array(bias))

    def check(gate, wanted):
        *routed, logits = router.route(hidden_states=array(hidden), gate=gate, emit="logits")
        torch.testing.assert_close(torch.as_tensor(logits), wanted)
        assert_same(routed, router.route(logits))

    before = hidden @ weight.T + bias
    weight.neg_()
    check(gate, before)
    twin = copy.deepcopy(gate)
    gate.refresh(array(weight), array(bias))
    check(gate, hidden @ weight.T + bias)
    check(pickle.loads(pickle.dumps(gate)), hidden @ weight.T + bias)
    with pytest.raises(InvalidArgumentError, match="gate_weight"):
        twin.refresh(array(randn(8, 25)), array(bias))
    check(twin, before)


def test_a_gate_weight_is_read_at_each_call(array, router):
    for width in (24, 5, 24):
        hidden, weight = randn(5, width), randn(8, width, seed=1)
        for _ in range(2):
            *_, logits = router.route(
                hidden_states=array(hidden), gate_weight=array(weight), emit="logits"
            )
            torch.testing.assert_close(torch.as_tensor(logits), hidden @ weight.T)
            weight.data.mul_(-2)


def test_a_refresh_wants_the_types_and_the_bias_that_the_gate_had(array, router):
    weight, bias = randn(8, 4), randn(8)
    for prepared, refreshed, words in (
        ((weight, bias), (weight,), "gate_bias is missing"),
        ((weight,), (weight, bias), "gate_bias is given"),
        ((weight,), (weight.half(),), "gate_weight: type is f16, wanted f32"),
        ((weight, bias), (weight, bias[:1]), r"gate_bias: shape is \[1\]"),
    ):
        with pytest.raises(InvalidArgumentError, match=words):
            router.prepare_gate(*map(array, prepared)).refresh(*map(array, refreshed))


def test_a_gate_may_be_prepared_and_refreshed_under_torch_func_but_not_from_its_tensors():
    router, hidden, weight = Router(routing=SMALL), randn(5, 4), randn(8, 4)

    def total(hidden, weight):
        gate = router.prepare_gate(weight)
        gate.refresh(weight)
        return router.logits(hidden, gate).sum()

    found = torch.func.grad(lambda hidden: total(hidden, weight))(hidden)
    torch.testing.assert_close(found, weight.sum(dim=0).expand(5, 4))
    for transformed in (torch.func.grad(total, 1), torch.vmap(total, (None, 0))):
        with pytest.raises(InvalidArgumentError, match="gate_weight is not a dense tensor"):
            transformed(hidden, weight)


def test_a_backend_that_lacks_an_operation_refuses_it_by_name(older):
    router = Router(older)
    assert router.serves("hidden_states", "packed")
    assert not router.serves("packed", "plan")
    for device in ("cpu", "meta"):
        with pytest.raises(UnsupportedError, match="does not serve plan"):
            router.plan(torch.eye(2, device=device).int())
    with pytest.raises(InvalidArgumentError, match="serves names 'plans'"):
        router.serves("plans")


def test_the_exact_gate_alone_gives_routes_logits_for_a_row_in_any_batch(array):
    router = Router(routing=SMALL, exact_gate=True)
    hidden, weight, bias = randn(2, 20, 300).bfloat16(), randn(8, 300).bfloat16(), randn(8)
    given = {"gate_weight": array(weight), "gate_bias": array(bias)}
    logits = router.logits(array(hidden), **given)
    torch.testing.assert_close(torch.as_tensor(logits), hidden.float() @ weight.float().T + bias)
    assert_same(router.route(hidden_states=array(hidden), emit="logits", **given)[2:], [logits])
    gate = router.prepare_gate(*given.values())
    assert_same([router.logits(array(hidden[1, :1]), gate)], [logits[1, :1]])
    assert pickle.loads(pickle.dumps(router)).info["exact_gate"]


def test_sixty_layers_keep_no_copy_of_their_weights():
    run_python(
        """
        import os
        import numpy as np
        from moe_router import Router

        def megabytes():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6

        weights, hidden = np.ones((60, 128, 2048), "f4"), np.ones((256, 2048), "f4")
        Router("qwen3-30b-a3b").route(hidden_states=hidden[:1], gate_weight=weights[0])
        before, routers = megabytes(), [Router("qwen3-30b-a3b") for _ in weights]
        for router, weight in zip(routers, weights):
            router.route(hidden_states=hidden, gate_weight=weight)
        assert megabytes() - before < 5, megabytes() - before
        """
    )


SCALED = {
    "model_type": "muse_spark_text",
    "hidden_size": 32,
    "num_local_experts": 16,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 2,
    "output_multiplier": 0.3,
}


def test_a_models_gate_scale_applies_to_every_kind_of_gate_and_to_copies_of_the_router(array):
    hidden, weight, bias = randn(9, 32), randn(16, 32, seed=1).bfloat16(), randn(16, seed=2)
    plain = Router(model=SCALED, gate_scale=1)
    wanted = plain.logits(hidden, gate_weight=weight.float() * 0.3, gate_bias=bias * 0.3)
    hidden, weight, bias = array(hidden), array(weight), array(bias)
    made = Router(model=SCALED)
    for router in (made, Router(made.config), pickle.loads(pickle.dumps(made))):
        gate, refreshed = router.prepare_gate(weight, bias), router.prepare_gate(-weight, -bias)
        refreshed.refresh(weight, bias)
        gates = [{"gate": each} for each in (gate, refreshed, copy.deepcopy(gate))]
        for given in (*gates, {"gate_weight": weight, "gate_bias": bias}):
            routed = router.route(
                hidden_states=hidden, correction_bias=bias, emit="logits", **given
            )
            for logits in (routed[2], router.logits(hidden, **given)):
                torch.testing.assert_close(torch.as_tensor(logits), wanted)
    with pytest.raises(InvalidArgumentError, match="another router prepared it"):
        made.logits(hidden, plain.prepare_gate(weight))
    Router(made.config, exact_gate=False).logits(hidden, made.prepare_gate(weight))


def test_a_gate_scale_compiles_and_has_its_gradient():
    router, hidden, weight = Router(model=SCALED), randn(9, 32), randn(16, 32).requires_grad_()
    logits = torch.compile(router.logits, fullgraph=True, backend="aot_eager")
    found, wanted = logits(hidden, gate_weight=weight), 0.3 * hidden @ weight.T
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), weight) for z in (found, wanted)))


def test_a_program_that_would_scale_the_gate_twice_is_stopped():
    with pytest.raises(InvalidArgumentError, match="multiplies a gate by gate_scale itself"):
        Router(model=SCALED).info["model"]["gate_scale"]
    assert Router(model=SCALED | {"output_multiplier": 1}).info["model"]["gate_scale"] == 1
    assert Router(model=SCALED, gate_scale=1).info["model"]["gate_scale"] == pytest.approx(0.3)
