"""The models' own routing functions and the special routers, against vLLM's real code."""

import ast
import importlib
import inspect
import pickle
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from engine_support import (
    EXPERTS,
    TOKENS,
    TOP_K,
    assert_same_routes,
    batch,
    bias,
    compiled_graphs,
    launches,
    since,
    token_table,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router import (
    aiter_shared_routed_fused_moe_router,
    dsv4_topk,
    fused_topk_bias_router,
    grouped_topk_router,
    zero_expert_router,
)
from vllm.model_executor.layers.fused_moe.router import router_factory as routers
from vllm_support import compare, loading_log, make, native, ours, taken

from moe_router._engines import vllm_hooks, vllm_routers

pytestmark = pytest.mark.usefixtures("vllm_config")


def model(name):
    return importlib.import_module(f"vllm.model_executor.models.{name}")


def bound(method, **attributes):
    return MethodType(method, SimpleNamespace(**attributes))


def gemma():
    return bound(model("gemma4").Gemma4Router.routing_function, per_expert_scale=1 + bias())


def intern(groups):
    block = model("interns1_pro").InternS1ProMoeSparseMoeBlock
    return bound(
        block._custom_routing_function, n_groups=groups, get_group_offsets=block.get_group_offsets
    )


NEMOTRON = "vllm.models.nemotron_shortcut.nvidia.moe.layer"


def nemotron():
    return bound(
        importlib.import_module(NEMOTRON).NemotronShortcutMoE.route_logit_space,
        gate=SimpleNamespace(e_score_correction_bias=10 * bias()),
        routed_scaling_factor=2.5,
        fused_topk=False,
    )


FUNCTIONS = [
    pytest.param(lambda: model("llama4").Llama4MoE.custom_routing_function, 1, False, id="llama4"),
    pytest.param(lambda: model("cohere2_moe").token_choice_with_bias, 6, False, id="cohere2"),
    pytest.param(lambda: model("cohere2_moe").token_choice_with_bias, 6, True, id="cohere2-norm"),
    pytest.param(lambda: model("phimoe").phimoe_routing_function, 2, False, id="phi"),
    pytest.param(gemma, 6, True, id="gemma4"),
    pytest.param(lambda: intern(4), 8, False, id="intern-groups"),
    pytest.param(lambda: intern(-1), 8, True, id="intern"),
    pytest.param(nemotron, 6, True, id="nemotron", marks=since("vllm", 0, 35)),
    pytest.param(nemotron, 1, False, id="nemotron-top1", marks=since("vllm", 0, 35)),
]


@pytest.mark.parametrize(("function", "top_k", "renormalize"), FUNCTIONS)
def test_a_known_function_is_taken_and_gives_its_own_routes(
    function, top_k, renormalize, our_calls
):
    flags = {"custom_routing_function": function(), "top_k": top_k, "renormalize": renormalize}
    for router in (ours(**flags), taken(routers.CustomRoutingRouter, **flags)):
        our_calls.clear()
        routes = compare(router, native(**flags))
        assert our_calls[-1] is router._moe_router
    (graph,), (compiled,) = compiled_graphs(router.select_experts, [batch()])
    assert "moe_router" in graph and all(map(torch.equal, compiled, routes))


@since("vllm", 0, 36)
@pytest.mark.parametrize("ranks", [1, 2])
def test_nemotron_empties_padded_rows_only_with_data_parallelism(ranks, vllm_config, monkeypatch):
    monkeypatch.setattr(f"{NEMOTRON}.get_dp_group", lambda: SimpleNamespace(world_size=ranks))
    flags, padding = {"custom_routing_function": nemotron()}, torch.arange(TOKENS) >= 30
    router = taken(routers.CustomRoutingRouter, **flags)
    with set_forward_context(None, vllm_config, is_padding=padding):
        ids = compare(router, native(**flags))[1]
    assert torch.equal(ids[:, 0] < 0, padding & (ranks > 1))


@pytest.mark.parametrize(
    ("source", "block", "renormalize", "more"),
    [
        ("minicpm", "MiniCPMMoE", True, {}),
        ("bert_with_rope", "NomicMoE", False, {"hidden_act": "gelu"}),
    ],
)
def test_a_block_without_a_router_is_taken_before_it_compiles(
    source, block, renormalize, more, vllm_config, caplog
):
    source = model(source)
    layers = torch.nn.ModuleDict({"mlp": getattr(source, block)(EXPERTS, TOP_K, 8, 8, **more)})
    assert "took mlp for <Router: 6 of 64" in loading_log(layers, vllm_config, caplog)
    (graph,), (routes,) = compiled_graphs(
        lambda *inputs: source.fused_topk(*inputs, TOP_K, renormalize=renormalize), [batch()]
    )
    assert "moe_router" in graph
    assert_same_routes(routes, native(renormalize=renormalize).select_experts(*batch()))


@pytest.mark.parametrize(
    ("block", "scoring_func", "groups", "kept"),
    [("KimiMoE", "sigmoid", 1, 1), ("KimiMoE", "softmax", 8, 3), ("Glm5NextMoE", "sigmoid", 1, 1)],
)
def test_megamoes_grouped_top_k_is_taken(block, scoring_func, groups, kept, vllm_config, caplog):
    flags = {
        "renormalize": True,
        "e_score_correction_bias": bias(),
        "num_expert_group": groups,
        "topk_group": kept,
        "scoring_func": scoring_func,
        "routed_scaling_factor": 2.5,
    }
    mlp = type(block, (torch.nn.Module,), {})()  # the real ones are built only on a GPU
    vars(mlp).update(
        flags,
        use_mega_moe=True,
        moe_renormalize=True,
        mega_renormalize=True,
        moe_router_activation_func=scoring_func,
        gate=SimpleNamespace(e_score_correction_bias=bias()),
        experts=SimpleNamespace(top_k=TOP_K),
    )
    line = loading_log(torch.nn.ModuleDict({block: mlp}), vllm_config, caplog)
    assert f"took {block} for <Router: 6 of 64 experts by {scoring_func}" in line
    assert_same_routes(
        grouped_topk_router.fused_grouped_topk(*batch(), TOP_K, **flags),  # vLLM's needs CUDA
        grouped_topk_router.grouped_topk(*batch(), TOP_K, **flags),
    )


def test_phi_shares_a_weight_among_close_logits():
    function = model("phimoe").phimoe_routing_function
    router = ours(custom_routing_function=function, top_k=2, renormalize=False)
    hidden, logits = batch()
    routes = router.select_experts(hidden, 10 + logits / 20)
    assert_same_routes(routes, function(hidden, 10 + logits / 20, 2, False))
    assert isinstance(router, vllm_routers.Taken) and routes[0].max() < 1
    assert isinstance(pickle.loads(pickle.dumps(router)), vllm_routers.Taken)


def test_the_trial_leaves_parameters_alone_and_later_ones_are_followed():
    function = gemma()
    router = ours(custom_routing_function=function)
    assert torch.equal(function.__self__.per_expert_scale, 1 + bias())
    function.__self__.per_expert_scale = torch.full((EXPERTS,), 3.0)
    torch.testing.assert_close(
        router.select_experts(*batch())[0].sum(1), torch.full((TOKENS,), 3.0)
    )


def test_a_known_function_that_has_changed_is_left(monkeypatch):
    phi = model("phimoe")
    monkeypatch.setattr(phi.sparsemixer, "__defaults__", (0.02,))
    flags = {"custom_routing_function": phi.phimoe_routing_function, "top_k": 2}
    router = ours(renormalize=False, **flags)
    reason = vllm_routers.take(vllm_hooks._routers, router, router._moe_built)
    assert "phimoe_routing_function, and ours disagree on trial rows" in reason
    assert type(router) is routers.CPURouter


@triton.jit
def _log1p(x):
    return tl.log(1 + x)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("shift", [0, -100])
def test_inklings_gate_weighs_its_shared_experts_with_the_picks(
    scaled, shift, monkeypatch, our_calls
):
    inkling = importlib.import_module("vllm.models.inkling.nvidia.moe")
    # Triton's interpreter has no libdevice.
    monkeypatch.setattr(inkling, "tldevice", SimpleNamespace(log1p=_log1p, exp=lambda x: tl.exp(x)))
    gate = inkling.InklingGate(8, EXPERTS, 2, 6, 8.0, use_global_scale=scaled, use_gate_bias=True)
    function = bound(inkling.InklingMoE._select_routed, gate=gate, _routed_sel=None)
    router = ours(custom_routing_function=function, renormalize=False)
    gate.bias.copy_(bias())
    if scaled:
        gate.global_scale.fill_(0.7)
    hidden, logits = batch(5, len(gate.weight))
    logits += shift
    our_calls.clear()
    weights, ids = inkling.InklingGate.select_experts(gate, logits)
    assert_same_routes(gate.select_experts(logits), (weights, ids), rtol=1e-4)
    routed = router.select_experts(hidden, logits)
    assert_same_routes(routed, (weights[:, :6], ids[:, :6]), rtol=1e-4)
    assert len(our_calls) == 2


FIRST_IMAGE = 20
DEEPSEEK_V4 = {
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "bias_vl": bias().flip(0) * 5,
    "image_sentinel_lo": FIRST_IMAGE,
}


@pytest.fixture
def dsv4_kernel():
    """vLLM defines its Triton kernel for DeepSeek-V4 only on a GPU."""
    tree = ast.parse(inspect.getsource(dsv4_topk))
    (kernel,) = [
        each for each in ast.walk(tree) if getattr(each, "name", "") == "_dsv4_topk_kernel"
    ]
    exec(compile(ast.Module([kernel], []), dsv4_topk.__file__, "exec"), vars(dsv4_topk))
    return dsv4_topk.dsv4_topk


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("shards", [1, 2])
def test_image_rows_pick_with_their_own_bias(hashed, shards, dsv4_kernel, our_calls):
    table, tokens = token_table()[0], torch.arange(TOKENS)
    hidden, logits = batch()
    weights, ids = dsv4_kernel(
        *(logits, bias(), torch.int32, 1.5),
        input_ids=tokens,
        bias_vl=DEEPSEEK_V4["bias_vl"],
        image_sentinel_lo=FIRST_IMAGE,
    )
    if hashed:  # whose kernel is CUDA's
        text = (tokens < FIRST_IMAGE) | (tokens >= FIRST_IMAGE + 5)
        ids[text] = table[tokens[text]]
        scores = torch.nn.functional.softplus(logits).sqrt().gather(1, ids.long())
        weights = 1.5 * scores / scores.sum(1, keepdim=True)
    flags = DEEPSEEK_V4 | {
        "e_score_correction_bias": None if hashed else bias(),
        "hash_indices_table": table if hashed else None,
    }
    router = taken(routers.FusedTopKBiasRouter, **flags)
    tokens = torch.cat([tokens, tokens.flip(0)][:shards])  # a draft layer passes every shard's ids
    assert_same_routes(router.select_experts(hidden, logits, input_ids=tokens), (weights, ids))
    for_mega_moe = fused_topk_bias_router.fused_topk_bias(
        hidden, logits, topk=TOP_K, renormalize=True, input_tokens=tokens, **flags
    )
    assert_same_routes(for_mega_moe, (weights, ids))
    assert len(our_calls) == 2
    select = partial(router.select_experts, hidden, logits, input_ids=tokens)
    assert launches(select) == ["moe_router"]


def test_zero_experts_become_expert_0_and_a_share_of_the_input(monkeypatch, our_calls):
    flags = {
        "e_score_correction_bias": bias() / 10,
        "zero_expert_type": "identity",
        "global_num_experts": 40,
        "num_logical_experts": 40,
        "renormalize": False,
        "routed_scaling_factor": 6.0,
    }
    router, reference = ours(**flags), native(**flags)
    hidden, logits = torch.randn(5, 256), batch(5)[1]
    routes = router.select_experts(hidden, logits)
    # With AITER on and its top-k off, vLLM's function runs its torch code.
    aiter = SimpleNamespace(is_fused_moe_enabled=lambda: True, is_topk_gating_enabled=lambda: False)
    monkeypatch.setattr(fused_topk_bias_router, "rocm_aiter_ops", aiter)
    vllms = inspect.unwrap(fused_topk_bias_router.fused_topk_bias)
    monkeypatch.setattr(zero_expert_router, "fused_topk_bias", vllms)
    expected = reference.select_experts(hidden, logits)
    assert our_calls == [router._moe_router] and (routes[0] == 0).any()
    assert_same_routes(routes, expected)
    torch.testing.assert_close(router.zero_expert_output, reference.zero_expert_output)


def test_the_shared_experts_gate_is_the_last_column_of_the_logits(monkeypatch, our_calls):
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe

    def softmax_kernel(_weights, _ids, _sources, logits, _renormalize):
        best = logits.topk(TOP_K)
        return best.values.softmax(1), best.indices

    module = aiter_shared_routed_fused_moe_router
    buffers = torch.ones(TOKENS, TOP_K + 1), torch.full((TOKENS, TOP_K + 1), EXPERTS)
    monkeypatch.setattr(rocm_aiter_moe, "aiter_topK_meta_data", buffers)
    monkeypatch.setattr(module, "dispatch_topk_softmax_func", lambda **_: softmax_kernel)
    monkeypatch.setattr(module.rocm_aiter_ops, "fuse_sigmoid_in_kernel", lambda _: False)
    flags = {"num_fused_shared_experts": 1}
    candidates = []
    if "has_shared_expert_gate" in inspect.signature(routers.create_fused_moe_router).parameters:
        flags["has_shared_expert_gate"] = True
        candidates.append(ours(**flags))
    candidates.append(taken(module.AiterSharedRoutedFusedMoERouter, **flags))
    inputs = batch(experts=EXPERTS + 1)
    expected = make(module.AiterSharedRoutedFusedMoERouter, flags).select_experts(*inputs)
    for router in candidates:
        assert_same_routes(router.select_experts(*inputs), expected)
    assert len(our_calls) == len(candidates)
