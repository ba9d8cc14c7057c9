"""vLLM's own routers, with the adapter and without."""

import logging
import pickle

import pytest
import torch
import vllm.envs
from engine_support import (
    EXPERTS,
    TOKENS,
    TOP_K,
    assert_same_routes,
    batch,
    bias,
    compiled_graphs,
    every,
    release,
    run_python,
    since,
    token_table,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.experts.cpu_int4_moe import CPUExpertsInt4
from vllm.model_executor.layers.fused_moe.router import router_factory as routers
from vllm.model_executor.model_loader import utils as loading
from vllm_support import compare, loading_log, make, native, ours, taken

from moe_router import UnsupportedError
from moe_router._engines import hooking, vllm_hooks, vllm_routers
from moe_router._engines.routers import Routers

pytestmark = pytest.mark.usefixtures("vllm_config")

FLAGS = {
    "scoring_func": ("softmax", "sigmoid"),
    "e_score_correction_bias": (None, "bias"),
    "renormalize": (False, True),
    "routed_scaling_factor": (1.0, 2.5),
}
CACHE_KEY_WITHOUT_US = vllm.envs.compile_factors()


def test_this_release_has_every_name_that_we_use():
    assert hooking.features_off == {}


@pytest.mark.parametrize("flags", list(every(**FLAGS)))
@pytest.mark.parametrize("groups", [None, (1, 1), (8, 3)])
def test_cpu_routing_is_vllms(flags, groups, our_calls):
    if groups:
        flags = flags | {
            "use_grouped_topk": True,
            "num_expert_group": groups[0],
            "topk_group": groups[1],
        }
    elif flags["scoring_func"] == "sigmoid" and release("vllm") < (0, 34):
        pytest.skip("vLLM has ungrouped sigmoid on a CPU from 0.34")
    router, reference = ours(**flags), native(**flags)
    compare(router, reference)
    bias_ignored = (
        not groups and flags["scoring_func"] == "softmax" and flags["e_score_correction_bias"]
    )
    assert len(our_calls) == (0 if bias_ignored else 1)
    assert isinstance(router, routers.CPURouter)
    assert router.routing_method_type == reference.routing_method_type


def test_the_cpu_router_writes_no_shared_slots_and_neither_do_we(our_calls):
    flags = {"num_fused_shared_experts": 1, "shared_expert_weight": 0.4}
    compare(ours(**flags), native(**flags))
    assert len(our_calls) == 1


@pytest.mark.parametrize("flags", list(every(**FLAGS)))
@pytest.mark.parametrize("padded", [False, True])
def test_the_gpus_grouped_routing_is_vllms(flags, padded, vllm_config, our_calls):
    flags = flags | {"num_expert_group": 8, "topk_group": 3, "skip_padding": padded}
    padding = torch.arange(TOKENS + 3) % 4 == 1 if padded else None
    with set_forward_context(None, vllm_config, is_padding=padding):
        weights, ids = compare(
            taken(routers.GroupedTopKRouter, **flags), make(routers.GroupedTopKRouter, flags)
        )
    assert len(our_calls) == 1 and (ids == -1).any() == padded and not weights[ids == -1].any()


# The next two classes call CUDA kernels. vLLM's torch code for one group stands in for those.
def one_group(**flags):
    return native(use_grouped_topk=True, num_expert_group=1, topk_group=1, **flags)


@pytest.mark.parametrize(
    "flags", list(every(scoring_func=FLAGS["scoring_func"], renormalize=(False, True)))
)
def test_the_gpus_plain_routing_is_vllms_for_one_group(flags, our_calls):
    compare(taken(routers.FusedTopKRouter, **flags), one_group(**flags))
    assert len(our_calls) == 1


@pytest.mark.parametrize("flags", list(every(**FLAGS | {"e_score_correction_bias": ("bias",)})))
def test_the_gpus_biased_routing_is_vllms_for_one_group_with_shared_slots_after_the_replicas(flags):
    shared = {"num_fused_shared_experts": 2, "shared_expert_weight": 0.5}
    router = taken(routers.FusedTopKBiasRouter, global_num_experts=EXPERTS + 8, **shared, **flags)
    weights, ids = router.select_experts(*batch())
    assert_same_routes((weights[:, :-2], ids[:, :-2]), one_group(**flags).select_experts(*batch()))
    assert ids[:, -2:].tolist() == [[EXPERTS + 8, EXPERTS + 9]] * TOKENS
    assert (weights[:, -2:] == 0.5).all()


@pytest.mark.parametrize("hashed", [False, True])
def test_deepseek_v4_follows_the_formula_of_vllms_kernels(hashed):
    table, tokens = token_table()
    router = ours(
        scoring_func="sqrtsoftplus",
        e_score_correction_bias="bias",
        routed_scaling_factor=1.5,
        hash_indices_table=table if hashed else None,
    )
    scores = torch.nn.functional.softplus(batch()[1].double()).sqrt()
    ids = table[tokens].long() if hashed else (scores + bias()).topk(TOP_K).indices
    picked = scores.gather(1, ids)
    expected = 1.5 * picked / picked.sum(1, keepdim=True), ids
    assert_same_routes(router.select_experts(*batch(), input_ids=tokens), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32])
def test_ids_have_the_type_that_the_expert_kernel_asks_for(dtype):
    for router in (ours(), taken(routers.FusedTopKRouter)):
        ids = router.select_experts(*batch(), dtype)[1]
        assert ids.dtype == dtype
        assert torch.equal(ids.long(), batch()[1].topk(TOP_K).indices)


def test_the_capturer_gets_logical_ids_and_replicas_have_no_logits(our_calls):
    router, captured = ours(global_num_experts=EXPERTS + 8, num_logical_experts=EXPERTS), []
    router.set_capture_fn(captured.append)
    ids = compare(router, native())[1]
    assert len(our_calls) == 1 and torch.equal(*captured, ids)


@pytest.mark.parametrize("tokens", [0, 1, 64])
def test_minimax_m2s_routers_are_made_when_the_model_is_built(tokens, minimax_m2_model, our_calls):
    router = minimax_m2_model.model.layers[1].block_sparse_moe.experts.router
    router.e_score_correction_bias.copy_(bias(16))
    routes = router.select_experts(*batch(tokens, 16))
    assert our_calls == [router._moe_router] and routes[1].shape == (tokens, 4)
    if tokens:  # vLLM's own code fails on an empty batch
        flags = {"scoring_func": "sigmoid", "global_num_experts": 16, "top_k": 4}
        reference = one_group(e_score_correction_bias=bias(16), **flags)
        assert_same_routes(routes, reference.select_experts(*batch(tokens, 16)))


@pytest.fixture(scope="module")
def minimax_m2_model(vllm_config):
    return loading.initialize_model(vllm_config)


@pytest.fixture
def new_model(vllm_config, monkeypatch):
    def build():
        monkeypatch.setattr(vllm_config.compilation_config, "static_forward_context", {})
        return loading.initialize_model(vllm_config)

    return build


def test_a_layer_whose_expert_kernel_routes_is_logged_and_keeps_our_router(new_model):
    model = new_model()
    runner = model.model.layers[0].block_sparse_moe.experts
    runner.routed_experts.quant_method.experts_cls = CPUExpertsInt4
    first, second = dict(vllm_hooks._review(model)).values()
    assert first.startswith("its expert kernel routes by itself")
    assert isinstance(runner.router, vllm_routers.Taken) and second.routing["num_experts"] == 16


@since("vllm", 0, 36)
def test_a_padded_batch_of_such_a_layer_comes_to_us_with_data_parallelism(
    new_model, vllm_config, our_calls, monkeypatch
):
    model = new_model()
    runner = model.model.layers[0].block_sparse_moe.experts
    experts = runner.routed_experts
    experts.quant_method.experts_cls = CPUExpertsInt4
    dict(vllm_hooks._review(model))
    monkeypatch.setattr(runner.moe_config.moe_parallel_config, "dp_size", 2)
    monkeypatch.setattr(type(experts), "supports_precomputed_routing", True)
    experts.forward_monolithic_routed = lambda hidden, weights, ids: ids
    padding = torch.arange(TOKENS) >= 30
    with set_forward_context(None, vllm_config, is_padding=padding):
        ids = runner._apply_quant_method(*batch(experts=16), None)[1]
    assert our_calls == [runner.router._moe_router] and torch.equal(ids[:, 0] < 0, padding)


@since("vllm", 0, 36)
@pytest.mark.parametrize("always", [False, True])
def test_always_route_makes_vllm_choose_a_kernel_that_calls_us(always, new_model, monkeypatch):
    monkeypatch.setattr(vllm_hooks._routers, "always_route", always)
    runner = new_model().model.layers[0].block_sparse_moe.experts
    assert runner.moe_config.require_decomposed_backend == always


def test_always_route_refuses_a_layer_that_would_still_bypass_us(
    new_model, vllm_config, monkeypatch
):
    monkeypatch.setattr(vllm_hooks._routers, "always_route", True)
    model = new_model()
    runner = model.model.layers[1].block_sparse_moe.experts
    runner.routed_experts.quant_method.experts_cls = CPUExpertsInt4
    with pytest.raises(UnsupportedError, match=r"layers\.1\..*routes by itself.*--moe-backend"):
        vllm_hooks._finish_loading(lambda _: None, model)


@pytest.mark.parametrize(
    ("config", "always"),
    [
        ({}, False),
        ({"exact_gate": True}, True),
        ({"exact_gate": True, "always_route": False}, False),
    ],
)
def test_exact_gate_implies_always_route(config, always):
    assert Routers(config, logging.getLogger()).always_route == always


def test_loading_logs_once_what_was_taken_and_left(vllm_config, caplog):
    model = torch.nn.ModuleList(torch.nn.Module() for _ in range(4))
    layers = ours(), ours(), ours(custom_routing_function=print), ours(global_num_experts=5000)
    for block, router in zip(model, layers, strict=True):
        block.router = router
    loading_log(model, vllm_config, caplog)
    line = loading_log(model, vllm_config, caplog)
    for part in (
        "took {0,1}.router for <Router: 6 of 64 experts by softmax",
        "left {2}.router: the model has its own routing function, print",
        "left {3}.router: num_experts is",
    ):
        assert part in line
    assert "moe_align_block_size" not in line
    assert [isinstance(each, vllm_routers.Taken) for each in layers] == [True, True, False, False]


def test_a_router_for_selection_alone_leaves_the_gate_out():
    router = ours()._moe_router
    assert not router.serves("hidden_states") and not router.config.get("exact_gate")


def test_all_layers_compile_to_the_same_graph_with_our_operator():
    flags = {"scoring_func": "sigmoid", "e_score_correction_bias": "bias"}
    calls, seen = [batch(5), batch(9)], []
    for _ in range(2):
        graphs, results = compiled_graphs(ours(**flags).select_experts, calls, dynamic=True)
        seen += graphs
        for routes, inputs in zip(results, calls, strict=True):
            assert_same_routes(routes, one_group(**flags).select_experts(*inputs))
    assert len(seen) == 2 and seen[0] == seen[1] and "moe_router" in seen[0]


def test_graphs_that_were_cached_without_us_are_not_reused():
    added = vllm.envs.compile_factors().keys() - CACHE_KEY_WITHOUT_US.keys()
    assert added == {"MOE_ROUTER_CONFIG"}


def test_a_taken_router_pickles():
    compare(pickle.loads(pickle.dumps(ours())), native())


@pytest.mark.slow
def test_a_missing_way_in_stops_vllm():
    script = (
        f"import {routers.__name__} as factory; del factory.create_fused_moe_router\n"
        "import vllm; vllm.EngineArgs('.'); print('SERVING')"
    )
    result = run_python("-c", script, MOE_ROUTER_CONFIG="auto")
    assert result.returncode == 1 and "SERVING" not in result.stdout
    assert "moe_router._errors" in result.stdout and "create_fused_moe_router" in result.stdout


WITHOUT_NAMES = f"""
import torch, vllm._custom_ops, vllm._aiter_ops
from vllm.model_executor.layers.fused_moe.router import zero_expert_router
import {routers.__name__} as factory
del vllm._custom_ops.moe_align_block_size, zero_expert_router.ZeroExpertRouter
vllm.EngineArgs('.')
print("ROUTED BY", factory.create_fused_moe_router(2, 8)._moe_router)
"""


@pytest.mark.slow
def test_other_missing_names_turn_off_only_their_features():
    result = run_python("-c", WITHOUT_NAMES, MOE_ROUTER_CONFIG="auto")
    assert "ROUTED BY <Router: 2 of 8" in result.stdout
    assert result.stdout.count("does without") == 2
    assert "does without moe_align_block_size: vllm._custom_ops" in result.stdout
    assert "does without the layers of ZeroExpertRouter" in result.stdout
