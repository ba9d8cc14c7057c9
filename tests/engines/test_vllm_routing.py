"""vLLM's own routers, with the adapter and without."""

import inspect
import os
import pickle

import pytest
import torch
from engine_support import (
    EXPERTS,
    TOKENS,
    TOP_K,
    assert_same_routes,
    batch,
    bias,
    every,
    run_python,
    token_table,
)

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import vllm.envs
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.experts.cpu_int4_moe import CPUExpertsInt4
from vllm.model_executor.layers.fused_moe.router import router_factory as routers
from vllm.model_executor.model_loader import utils as loading
from vllm.plugins import load_general_plugins

from moe_router._engines import vllm_hooks

FLAGS = {
    "scoring_func": ("softmax", "sigmoid"),
    "e_score_correction_bias": (None, "bias"),
    "renormalize": (False, True),
    "routed_scaling_factor": (1.0, 2.5),
}
CACHE_KEY_WITHOUT_US = vllm.envs.compile_factors()


@pytest.fixture(scope="module", autouse=True)
def vllm_config(minimax_m2, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_ROUTER_CONFIG", "auto")
        load_general_plugins()
    config = EngineArgs(
        str(minimax_m2), skip_tokenizer_init=True, enforce_eager=True, dtype="float32"
    ).create_engine_config()
    with set_current_vllm_config(config):
        store = tmp_path_factory.mktemp("distributed") / "store"
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        yield config


def make(create, flags):
    if flags.get("e_score_correction_bias"):
        flags = flags | {"e_score_correction_bias": torch.nn.Parameter(bias())}
    return create(**{"top_k": TOP_K, "global_num_experts": EXPERTS, **flags})


def ours(**flags):
    return make(routers.create_fused_moe_router, flags)


def native(**flags):
    return make(inspect.unwrap(routers.create_fused_moe_router), flags)


def taken(gpu_class, **flags):
    """On a CPU the factory makes only CPURouter, so a GPU's class is handed over by itself."""
    router = make(gpu_class, flags)
    vllm_hooks._take(router, EXPERTS)
    return router


def compare(our_router, native_router):
    routes = our_router.select_experts(*batch())
    assert_same_routes(routes, native_router.select_experts(*batch()))
    return routes


@pytest.mark.parametrize("flags", list(every(**FLAGS)))
@pytest.mark.parametrize("groups", [None, (1, 1), (8, 3)])
def test_cpu_routing_is_vllms(flags, groups, our_calls):
    if groups:
        flags = flags | {
            "use_grouped_topk": True,
            "num_expert_group": groups[0],
            "topk_group": groups[1],
        }
    router, reference = ours(**flags), native(**flags)
    compare(router, reference)
    bias_ignored = (
        not groups and flags["scoring_func"] == "softmax" and flags["e_score_correction_bias"]
    )
    assert len(our_calls) == (0 if bias_ignored else 1)
    assert isinstance(router, routers.CPURouter)
    assert router.routing_method_type == reference.routing_method_type


def test_the_cpu_router_writes_no_shared_slots_and_neither_do_we(our_calls):
    flags = {"scoring_func": "sigmoid", "num_fused_shared_experts": 1, "shared_expert_weight": 0.4}
    compare(ours(**flags), native(**flags))
    assert len(our_calls) == 1


@pytest.mark.parametrize("flags", list(every(**FLAGS)))
@pytest.mark.parametrize("padded", [False, True])
def test_the_gpus_grouped_routing_is_vllms(flags, padded, vllm_config, our_calls):
    flags = flags | {"num_expert_group": 8, "topk_group": 3}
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
        assert_same_routes(
            routes, routers.CPURouter._compute_routing(router, *batch(tokens, 16), None)
        )


@pytest.fixture(scope="module")
def minimax_m2_model(vllm_config):
    return loading.initialize_model(vllm_config)


def test_a_layer_whose_expert_kernel_routes_is_given_back(minimax_m2_model):
    runner = minimax_m2_model.model.layers[0].block_sparse_moe.experts
    runner.routed_experts.quant_method.experts_cls = CPUExpertsInt4
    first, second = dict(vllm_hooks._review(minimax_m2_model)).values()
    assert (
        first == "its expert kernel routes by itself" and type(runner.router) is routers.CPURouter
    )
    assert second.routing["num_experts"] == 16


def test_loading_logs_once_what_was_taken_and_left(vllm_config, caplog):
    model = torch.nn.ModuleList(
        [
            ours(),
            ours(),
            ours(custom_routing_function=print),
            ours(
                e_score_correction_bias="bias", zero_expert_type="identity", num_logical_experts=60
            ),
            ours(has_shared_expert_gate=True),
            ours(global_num_experts=5000),
            ours(),
        ]
    )
    model[-1].bias_vl = bias()
    for _ in range(2):
        loading.process_weights_after_loading(model, vllm_config.model_config, torch.device("cpu"))
    (record,) = {record for record in caplog.records if record.name == "vllm.moe_router"}
    for part in (
        "took {0,1} for <Router: 6 of 64 experts by softmax",
        "left {2}: the model has its own routing function",
        "left {3}: ZeroExpertRouter",
        "left {4}: its logits hold the shared expert's gate",
        "left {5}: num_experts is",
        "left {6}: image tokens",
    ):
        assert part in record.getMessage()
    assert [isinstance(router, vllm_hooks._Taken) for router in model] == [True] * 2 + [False] * 5


def test_all_layers_compile_to_the_same_graph_with_our_operator():
    flags = {"scoring_func": "sigmoid", "e_score_correction_bias": "bias"}
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph.code)
        return graph

    for _ in range(2):
        torch.compiler.reset()
        compiled = torch.compile(
            ours(**flags).select_experts, backend=keep, fullgraph=True, dynamic=True
        )
        for tokens in (5, 9):
            with torch.compiler.set_stance("default"):
                routes = compiled(*batch(tokens))
            assert_same_routes(routes, native(**flags).select_experts(*batch(tokens)))
    assert len(graphs) == 2 and graphs[0] == graphs[1] and "moe_router.route" in graphs[0]


def test_graphs_that_were_cached_without_us_are_not_reused():
    added = vllm.envs.compile_factors().keys() - CACHE_KEY_WITHOUT_US.keys()
    assert added == {"MOE_ROUTER_CONFIG"}


def test_a_taken_router_pickles():
    compare(pickle.loads(pickle.dumps(ours())), native())


@pytest.mark.parametrize(
    ("prelude", "config", "message"),
    [
        ("", "absent.yaml", "absent.yaml"),
        (
            f"import {routers.__name__} as factory; del factory.create_fused_moe_router",
            "auto",
            "create_fused_moe_router",
        ),
    ],
)
def test_a_wrong_config_or_a_missing_hook_stops_vllm(prelude, config, message):
    script = f"{prelude}\nimport vllm; vllm.EngineArgs(); print('SERVING')"
    result = run_python("-c", script, MOE_ROUTER_CONFIG=config)
    assert result.returncode == 1 and "SERVING" not in result.stdout
    assert "moe_router._errors" in result.stdout and message in result.stdout
