"""The gradients of route and of the gate, against autograd on a plain float64 router."""

import functools
import random

import pytest
import torch
from torch.autograd import forward_ad

from moe_router import Router, UnsupportedError, grouped_topk
from plain_router import plain_weights
from support import DEEPSEEK, SMALL, assert_same, call_arguments, randn

pytestmark = pytest.mark.usefixtures("one_thread")

TOKENS, EXPERTS, HIDDEN = 12, 16, 10


def draw_routing(draw):
    scoring = draw.choice(["softmax", "sigmoid", "sigmoid", "sqrtsoftplus", "none", "sparsemixer"])
    routing = {
        "num_experts": EXPERTS,
        "top_k": 2,
        "scoring_func": scoring,
        "renormalize": False,
        "routed_scaling_factor": draw.choice([1, 2.5]),
        "num_fused_shared_experts": draw.choice([0, 1, 2]),
        "num_physical_experts": draw.choice([EXPERTS, EXPERTS + 4]),
        "padding_id": draw.choice([-1, 0]),
    }
    if scoring == "sparsemixer":
        routing["jitter_epsilon"] = draw.choice([0.01, 0.3])
    else:
        routing["top_k"] = draw.choice([1, 3, 4])
        routing["logit_softcap"] = draw.choice([0, 0, 3])
        routing["use_correction_bias"] = draw.random() < 0.5
        if draw.random() < 0.6:
            routing |= {"renormalize": True, "renormalize_epsilon": draw.choice([1e-20, 0.3, 0])}
        if draw.random() < 0.3:
            routing |= {"num_expert_group": 4, "topk_group": 2, "group_score": "top2_sum"}
        if routing["use_correction_bias"] and draw.random() < 0.3:
            routing["bias_target"] = "logits"
    if routing["num_fused_shared_experts"]:
        if scoring == "sigmoid" and routing["renormalize"] and draw.random() < 0.6:
            routing["shared_weight_func"] = "joint"
        else:
            routing["shared_weight_func"] = draw.choice(["constant", "sigmoid"])
            routing["shared_expert_weight"] = 0.4
    return routing


def draw_tensors(draw, routing):
    """Those that get a gradient, and the others. Indices stray out of range."""
    k, shared = routing["top_k"], routing["num_fused_shared_experts"]
    physical = routing["num_physical_experts"]
    columns = EXPERTS + shared * (routing.get("shared_weight_func", "constant") != "constant")
    values, others = {"logits": 2 * torch.randn(TOKENS, columns)}, {}
    if draw.random() < 0.4:
        values = {"hidden_states": torch.randn(TOKENS, HIDDEN)}
        values["gate_weight"] = torch.randn(columns, HIDDEN) / 2
        if draw.random() < 0.5:
            values["gate_bias"] = torch.randn(columns)
    if draw.random() < 0.4:
        values["expert_scale"] = torch.randn(EXPERTS) * (torch.rand(EXPERTS) < 0.8)
    if routing.get("use_correction_bias"):
        others["correction_bias"] = torch.randn(EXPERTS) / 4
        if draw.random() < 0.3:
            others["correction_bias"] = torch.randn(2, EXPERTS) / 4
            others["bias_index"] = torch.randint(3, (TOKENS,))
    if draw.random() < 0.5:
        table = torch.randint(-1, draw.choice([4, EXPERTS + 1]), (TOKENS, k))
        tokens = torch.randint(TOKENS + 1, (TOKENS,))
        by_token = {"token_ids": tokens, "token_to_experts": table}
        others |= draw.choice([{"forced_ids": table}, by_token])
        if draw.random() < 0.4:
            others["forced_mask"] = torch.rand(TOKENS) < 0.5
    if draw.random() < 0.4:
        others["logical_to_physical"] = torch.randint(-2, physical + 2, (EXPERTS, 2))
        others["replica_count"] = torch.randint(3, (EXPERTS,))
        if draw.random() < 0.5:
            others["replica_offset"] = torch.tensor([1])
    if draw.random() < 0.4:
        mask = {"padding_mask": torch.rand(TOKENS) < 0.3}
        others |= draw.choice([mask, {"num_valid_tokens": torch.tensor([TOKENS - 3])}])
    if draw.random() < 0.4:
        others["expert_map"] = torch.randint(-4, 8, (physical + shared,))
    return values, others


def leaves(values, dtype=torch.float32):
    return {name: value.detach().to(dtype).requires_grad_() for name, value in values.items()}


def gradients(outputs, inputs):
    loss = sum((each * randn(*each.shape, seed=at)).sum() for at, each in enumerate(outputs))
    return torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)


def plain_outputs(routing, values, others):
    """Our router says where the slots go; all arithmetic is the plain one's."""
    seer = Router(routing={**routing, "padding_id": -1})
    given = {name: value.detach().float() for name, value in values.items()} | others
    _, ids, logical_ids = seer.route(emit="logical_ids", **given)
    placed = seer.route(**given | {"expert_map": None})[1] >= 0
    logits = values.get("logits")
    if logits is None:
        gate = values["gate_weight"], values.get("gate_bias")
        logits = torch.nn.functional.linear(values["hidden_states"], *gate)
    weights = plain_weights(seer.routing, logits, logical_ids, values.get("expert_scale"))
    dropped = (weights * (placed & (ids < 0))).sum(dim=1)
    padded = others.get(
        "padding_mask", torch.arange(len(ids)) >= others.get("num_valid_tokens", 99)
    )
    logits = torch.where(padded[:, None], logits.detach(), logits)
    return {"weights": weights * (ids >= 0), "dropped_weight": dropped, "logits": logits}


def draw_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    routing = draw_routing(draw)
    values, others = draw_tensors(draw, routing)
    emit = ["dropped_weight"] * ("expert_map" in others)
    emit += ["logits"] * ("hidden_states" in values and draw.random() < 0.5)
    router = Router(routing=routing)

    def route(values):
        weights, _, *emitted = router.route(emit=emit, **values, **others)
        return weights, *emitted

    def plain(values):
        outputs = plain_outputs(routing, values, others)
        return [outputs[name] for name in ("weights", *emit)]

    return route, plain, values


def assert_close(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        scale = max(1.0, float(other.detach().abs().max()))
        torch.testing.assert_close(one.double(), other, rtol=1e-4, atol=2e-5 * scale)


@pytest.mark.parametrize("seeds", [range(at, at + 60) for at in range(0, 300, 60)], ids=str)
def test_random_settings_and_inputs_have_the_plain_routers_gradients(seeds):
    for seed in seeds:
        print("seed", seed)
        route, plain, values = draw_case(seed)
        ours, theirs = leaves(values), leaves(values, torch.float64)
        assert_close(route(ours), plain(theirs))
        found = gradients(route(ours), ours)
        assert_close(found, gradients(plain(theirs), theirs))
        assert_same(found, gradients(route(ours), ours))


@pytest.mark.parametrize("seed", range(6))
def test_a_compiled_backward_gives_eagers_gradients(seed):
    torch.compiler.reset()
    route, _, values = draw_case(seed)
    inputs = leaves(values)
    compiled = torch.compile(route, fullgraph=True, dynamic=seed == 0, backend="aot_eager")
    torch.testing.assert_close(
        gradients(compiled(inputs), inputs), gradients(route(inputs), inputs)
    )


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_second_derivatives_are_the_plain_routers(scoring):
    routing = {**SMALL, "scoring_func": scoring}
    router, values = Router(routing=routing), {"logits": randn(5, 8)}

    def second(weigh, inputs):
        loss = (weigh(inputs) * randn(5, 2)).square().sum()
        return gradients(torch.autograd.grad(loss, inputs["logits"], create_graph=True), inputs)

    assert_close(
        second(lambda given: router.route(**given)[0], leaves(values)),
        second(lambda z: plain_outputs(routing, z, {})["weights"], leaves(values, torch.float64)),
    )


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_the_ratios_of_tiny_scores_have_their_true_gradient(scoring):
    routing = {**SMALL, "scoring_func": scoring, "renormalize_epsilon": 0}
    values = {"logits": randn(5, 8) - 110}
    ours, theirs = leaves(values), leaves(values, torch.float64)
    assert_close(
        gradients(Router(routing=routing).route(**ours)[:1], ours),
        gradients([plain_outputs(routing, theirs, {})["weights"]], theirs),
    )


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus", "none"])
def test_logits_that_are_not_finite_get_no_gradient_and_spoil_no_other(scoring, renormalize):
    logits = randn(5, 8)
    logits[0], logits[1, 2], logits[2, :7], logits[3, 0] = torch.nan, torch.inf, -torch.inf, 3e38
    inputs = leaves({"logits": logits})
    router = Router(routing={**SMALL, "scoring_func": scoring, "renormalize": renormalize})
    (found,) = gradients(router.route(**inputs)[:1], inputs)
    assert found.isfinite().all()
    assert not found[~logits.isfinite()].any()
    assert found[4].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gradients_keep_types_and_leading_dimensions_and_ignore_autocast(dtype):
    router = Router(routing=SMALL, uses=["hidden_states"])
    values = {"hidden_states": randn(2, 3, HIDDEN), "gate_weight": randn(8, HIDDEN, seed=1)}
    narrow = leaves({**values, "gate_bias": randn(8)}, dtype)
    wide = leaves(narrow)
    for call in (lambda given: router.route(**given)[0], lambda given: router.logits(**given)):
        with torch.autocast("cpu"):
            found = gradients([call(narrow)], narrow)
        wanted = [each.to(dtype) for each in gradients([call(wide)], wide)]
        torch.testing.assert_close(found, wanted)


def test_the_gate_alone_has_the_gradients_of_linear():
    values = {"hidden_states": randn(5, 6), "gate_weight": randn(8, 6), "gate_bias": randn(8)}
    ours, theirs = leaves(values), leaves(values, torch.float64)
    assert_close(
        gradients([Router(routing=SMALL).logits(**ours)], ours),
        gradients([torch.nn.functional.linear(*theirs.values())], theirs),
    )


def test_backward_keeps_only_the_logits_and_ids_and_the_bias_gets_no_gradient():
    logits, bias = randn(64, 256).requires_grad_(), randn(256).requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        weights, ids = Router(DEEPSEEK).route(logits, correction_bias=bias)
    assert [tensor.data_ptr() for tensor in kept] == [logits.data_ptr(), ids.data_ptr()]
    weights.mul_(2)[:, 0].sum().backward()
    assert bias.grad is None
    assert not ids.requires_grad
    dropped_in = grouped_topk(logits, 8, 4, 8, True, 2.5, bias, 1)[0]
    assert_same(torch.autograd.grad(2 * dropped_in[:, 0].sum(), logits), [logits.grad])


def test_a_prepared_gate_passes_gradients_on_but_refuses_to_lose_its_own():
    router, weight = Router(routing=SMALL), torch.nn.Parameter(randn(8, 6))
    inputs = leaves({"hidden_states": randn(5, 6)})
    frozen = router.route(gate=router.prepare_gate(weight.detach()), **inputs)[:1]
    in_place = router.route(gate_weight=weight, **inputs)[:1]
    assert_same(gradients(frozen, inputs), gradients(in_place, inputs))
    weights, _ = router.route(hidden_states=randn(5, 6), gate=router.prepare_gate(weight))
    with pytest.raises(UnsupportedError, match="Pass gate_weight="):
        weights.sum().backward()


def test_out_is_refused_where_a_gradient_would_be_lost():
    router, logits = Router(routing=SMALL), randn(3, 8).requires_grad_()
    out = torch.empty(3, 2), torch.empty(3, 2).int()
    with pytest.raises(UnsupportedError, match="out= has no gradient"):
        router.route(logits, out=out)
    loss = (out[0] * logits[:, :2]).sum()
    router.route(logits.detach(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_notices_that_counts_which_it_saved_were_added_to():
    router, logits, load = Router(routing=SMALL), randn(3, 8).requires_grad_(), torch.ones(8).int()
    loss = (load * logits).sum()
    router.route(logits.detach(), expert_load=load)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_batched_gradients_pass_route_and_are_refused_for_permute():
    for seed in range(30):
        route, _, values = draw_case(seed)
        inputs = list((values := leaves(values)).values())
        weights = route(values)[0]
        incoming = randn(2, *weights.shape)
        grad = functools.partial(torch.autograd.grad, weights, inputs, retain_graph=True)
        wanted = [torch.stack(each) for each in zip(*map(grad, incoming), strict=True)]
        torch.testing.assert_close(grad(incoming, is_grads_batched=True), wanted)
    router, hidden = Router(routing=SMALL), randn(3, 4).requires_grad_()
    rows = router.permute(hidden, router.plan(torch.eye(3, 2).int()))
    with pytest.raises(UnsupportedError, match="is_grads_batched"):
        torch.autograd.grad(rows, hidden, randn(2, 6, 4), is_grads_batched=True)


def test_the_operator_passes_opcheck_with_gradients():
    router = Router(routing={**SMALL, "num_fused_shared_experts": 1, "padding_id": 0})
    values = {"hidden_states": randn(2, 3, 6), "gate_weight": randn(8, 6), "expert_scale": randn(8)}
    inputs = leaves(values) | {"expert_map": torch.arange(9) - 3}
    arguments = call_arguments(router, "route", inputs, "weights,ids,dropped_weight")
    torch.library.opcheck(torch.ops.moe_router.call.default, arguments)


@pytest.mark.filterwarnings(
    "error:There is a performance drop", "default:.*batching rule for aten..scatter_add_"
)  # torch 2.6 lacks that one
@pytest.mark.parametrize("seed", range(8))
def test_torch_func_gives_autograds_gradients_for_each_sample(seed):
    route, _, values = draw_case(seed)

    def loss(given):
        return route(given)[0].square().sum()

    samples = {name: torch.stack([value, value.flip(0)]) for name, value in values.items()}
    found = torch.func.vmap(torch.func.grad(loss))(samples)
    for at in range(2):
        inputs = leaves({name: value[at] for name, value in samples.items()})
        wanted = torch.autograd.grad(loss(inputs), list(inputs.values()))
        torch.testing.assert_close([found[name][at] for name in inputs], wanted)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_differentiation_is_refused():
    router, logits = Router(routing=SMALL), randn(3, 8)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward mode"):
        router.route(forward_ad.make_dual(logits, logits))
    for transform in (torch.func.jacfwd, torch.func.hessian):
        with pytest.raises(UnsupportedError, match="forward mode"):
            transform(lambda given: router.route(given)[0].square().sum())(logits)


@pytest.mark.parametrize("seed", range(40))
def test_padded_tokens_give_no_gradient_whatever_they_hold(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    routing = draw_routing(draw)
    values, others = draw_tensors(draw, routing)
    padded = torch.arange(TOKENS) >= 7
    others |= {"padding_mask": None, "num_valid_tokens": None}
    others |= draw.choice([{"padding_mask": padded}, {"num_valid_tokens": torch.tensor(7)}])
    name = "logits" if "logits" in values else "hidden_states"
    emit = ["dropped_weight"] * ("expert_map" in others) + ["logits"] * (name != "logits")

    def gradients_with(filling):
        inputs = leaves(values | {name: values[name].masked_fill(padded[:, None], filling)})
        weights, _, *emitted = Router(routing=routing).route(emit=emit, **inputs, **others)
        incoming = [randn(*each.shape) for each in (weights, *emitted)]
        for each in incoming:
            each[padded] = filling
        found = torch.autograd.grad([weights, *emitted], list(inputs.values()), incoming)
        assert not found[0][padded].any()
        return found

    for filling in (torch.nan, torch.inf, 3e38):
        assert_same(gradients_with(filling), gradients_with(0))
