"""SGLang's own select_experts and HashTopK, with the adapter and without."""

import dataclasses
import inspect
import logging
import os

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

os.environ["TRITON_INTERPRET"] = "1"  # runs SGLang's CUDA router on a CPU

from sglang.srt import runtime_context
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.environ import envs
from sglang.srt.eplb import expert_distribution
from sglang.srt.eplb.expert_location_dispatch import ExpertLocationDispatchInfo
from sglang.srt.layers.moe import hash_topk, topk
from sglang.srt.layers.moe.utils import MoeA2ABackend
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.srt.state_capturer import routed_experts

from moe_router import Router
from moe_router._engines.sglang_rules import TopKLayer

SCALING = {
    "routed_scaling_factor": (1.0, 2.5),
    "apply_routed_scaling_factor_on_output": (False, True),
}
GROUPS = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 3}


@pytest.fixture(scope="module", autouse=True)
def adapter(minimax_m2):
    arguments = ServerArgs(
        model_path=str(minimax_m2), device="cpu", attention_backend="torch_native"
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_ROUTER_CONFIG", "auto")
        load_plugins()


def make_config(biased=False, shared=0, **flags):
    return topk.TopKConfig(
        top_k=TOP_K + shared,
        correction_bias=bias() if biased else None,
        shared_experts=SharedExpertsConfig(num_fused_shared_experts=shared),
        torch_native=True,
        **flags,
    )


def native_select(*args, **kwargs):
    return inspect.unwrap(topk.select_experts)(*args, **kwargs)


def compare(config, **options):
    ours = topk.select_experts(*batch(), config, **options)
    assert_same_routes(ours, native_select(*batch(), config, **options))
    assert torch.equal(ours.router_logits, batch()[1])
    return ours


@pytest.mark.parametrize(
    "flags",
    list(
        every(
            scoring_func=("softmax", "sigmoid", "sqrtsoftplus"),
            biased=(False, True),
            renormalize=(False, True),
            routed_scaling_factor=(None, 2.5),
            apply_routed_scaling_factor_on_output=(False, True),
        )
    ),
)
def test_ungrouped_routing_is_sglangs(flags, our_calls):
    compare(make_config(**flags))
    assert len(our_calls) == 1


@pytest.mark.parametrize(
    "flags",
    list(
        every(
            groups=((1, 1), (8, 3)),
            scoring_func=("softmax", "sigmoid"),
            biased=(False, True),
            renormalize=(False, True),
            shared=(0, 1),
            fused_shared_experts_scaling_factor=(None, 0.25),
            **SCALING,
        )
    ),
)
def test_grouped_routing_is_sglangs(flags, our_calls):
    count, kept = flags["groups"]
    others = {name: value for name, value in flags.items() if name != "groups"}
    compare(make_config(use_grouped_topk=True, num_expert_group=count, topk_group=kept, **others))
    assert len(our_calls) == 1


@pytest.mark.parametrize(
    "flags",
    list(
        every(
            scoring_func=("sigmoid", "sqrtsoftplus"),
            renormalize=(False, True),
            num_fused_shared_experts=(0, 1, 2),
            **SCALING,
        )
    ),
)
def test_the_settings_for_a_gpu_give_what_sglangs_triton_router_gives(flags):
    shared = flags["num_fused_shared_experts"]
    plan = TopKLayer(
        "cuda",
        EXPERTS,
        TOP_K,
        shared_slots=shared,
        scoring_func=flags["scoring_func"],
        renormalize=flags["renormalize"],
        biased=True,
        factor=flags["routed_scaling_factor"],
        factor_in_weights=flags["apply_routed_scaling_factor_on_output"],
    ).plan()
    hidden, logits = batch(5)
    assert_same_routes(
        Router(routing=plan.routing).route(logits, correction_bias=bias()),
        topk.biased_topk_jit_kernel_impl(hidden, logits, bias(), TOP_K + shared, **flags),
    )


@pytest.mark.parametrize("flags", list(every(shared=(1, 2), **SCALING)))
def test_shared_slots_per_rank_are_added_by_sglang(flags, our_calls):
    with (
        runtime_context.get_flags().moe.override(a2a_backend=MoeA2ABackend.DEEPEP),
        runtime_context.get_parallel().override(moe_ep_rank=0),
    ):
        ours = compare(make_config(biased=True, **GROUPS, **flags))
    assert ours.topk_ids.shape == (TOKENS, TOP_K + flags["shared"])
    assert our_calls[0].routing["num_fused_shared_experts"] == 0


def rolled_placement():
    places = torch.arange(EXPERTS, dtype=torch.int32).roll(5)
    return ExpertLocationDispatchInfo(
        "static", places, places[:, None], torch.ones_like(places), EXPERTS
    )


@pytest.mark.parametrize("shared", [0, 1])
def test_ids_are_placed_and_padded_once_and_reach_the_recorder(shared, our_calls):
    class Recorder(expert_distribution.ExpertDistributionRecorder):
        def on_select_experts(self, topk_ids):
            recorded.append(topk_ids.sort().values)

    recorded = []
    usual = expert_distribution.get_global_expert_distribution_recorder()
    expert_distribution.set_global_expert_distribution_recorder(Recorder())
    try:
        ours = compare(
            make_config(biased=True, shared=shared, routed_scaling_factor=2.5, **GROUPS),
            expert_location_dispatch_info=rolled_placement(),
            num_token_non_padded=torch.tensor(30),
        )
    finally:
        expert_distribution.set_global_expert_distribution_recorder(usual)
    assert (ours.topk_ids[30:] == -1).all() and (ours.topk_ids[:30] >= 0).all()
    assert len(our_calls) == 1 and len(recorded) == 2 and torch.equal(*recorded)


@pytest.mark.parametrize(
    "flags",
    list(
        every(
            scoring_func=("softmax", "sigmoid", "sqrtsoftplus"), shared=(0, 1), scaled=(False, True)
        )
    ),
)
@pytest.mark.parametrize("fused", [False, True])
def test_hash_layers_are_sglangs(flags, fused, our_calls, monkeypatch):
    shared = SharedExpertsConfig(num_fused_shared_experts=0 if flags["scaled"] else flags["shared"])
    with runtime_context.get_model().override(shared_experts=shared):
        layer = hash_topk.HashTopK(
            TOP_K,
            EXPERTS,
            vocab_size=50,
            scoring_func=flags["scoring_func"],
            apply_routed_scaling_factor_on_output=flags["scaled"],
            layer_id=0,
        )
    table, tokens = token_table()
    layer.tid2eid.copy_(table)
    taken = not (shared.num_fused_shared_experts and flags["scoring_func"] == "softmax")
    with envs.SGLANG_OPT_USE_FUSED_HASH_TOPK.override(fused and taken):
        ours = layer(*batch(), tokens)
    assert len(our_calls) == taken
    monkeypatch.setattr(type(layer), "_forward_torch", inspect.unwrap(type(layer)._forward_torch))
    with envs.SGLANG_OPT_USE_FUSED_HASH_TOPK.override(False):
        assert_same_routes(ours, layer(*batch(), tokens))


def test_the_capturer_gets_logical_ids(our_calls):
    class Capturer:
        def capture(self, layer_id, topk_indices):
            captured.append((layer_id, topk_indices.sort().values.tolist()))

    captured, config = [], make_config(biased=True, **GROUPS)
    routed_experts.set_global_experts_capturer(Capturer())
    try:
        compare(config, layer_id=7, expert_location_dispatch_info=rolled_placement())
        config.allow_routed_experts_capture = False
        compare(config, layer_id=7)
    finally:
        routed_experts.set_global_experts_capturer(None)
    assert len(our_calls) == 2 and len(captured) == 2 and captured[0] == captured[1]


def last_experts(gating_output, topk, **_):
    ids = torch.arange(EXPERTS - topk, EXPERTS, dtype=torch.int32).repeat(len(gating_output), 1)
    return gating_output.gather(1, ids.long()), ids


@pytest.mark.parametrize(
    ("flags", "options", "reason"),
    [
        ({"custom_routing_function": last_experts}, {}, "its own routing function"),
        ({"shared": 1, **GROUPS}, {}, "weighs its shared expert per token"),
        ({"scoring_func": "sigmoid"}, {"dynamic_expert_bias": batch()[1]}, "bias per token"),
    ],
)
def test_what_we_cannot_reproduce_stays_with_sglang_and_is_logged_once(
    flags, options, reason, our_calls, caplog
):
    for _ in range(2):
        compare(make_config(**flags), **options)
    assert not our_calls
    assert sum(reason in message for message in caplog.messages) == 1


def minimax_m2_layer():
    return topk.TopK(
        8,
        layer_id=0,
        scoring_func="sigmoid",
        correction_bias=torch.nn.Parameter(bias(256)),
        routed_scaling_factor=1.0,
    )


@pytest.mark.parametrize("forward", ["forward", "forward_native", "forward_cpu", "forward_xpu"])
@pytest.mark.parametrize("tokens", [0, 1, 64])
def test_minimax_m2_routes_through_each_forward_without_amx(forward, tokens, our_calls):
    layer = minimax_m2_layer()
    ours = getattr(layer, forward)(*batch(tokens, 256))
    native = dataclasses.replace(layer.topk_config, torch_native=True)
    assert_same_routes(ours, native_select(*batch(tokens, 256), native))
    assert len(our_calls) == 1


def test_a_reloaded_or_replaced_bias_is_followed():
    config = make_config(biased=True, scoring_func="sigmoid")
    config.correction_bias[3] = 9
    assert (compare(config).topk_ids[:, 0] == 3).all()
    config.correction_bias = config.correction_bias.roll(1)
    assert (compare(config).topk_ids[:, 0] == 4).all()


def test_a_flag_that_changes_between_calls_is_followed(our_calls):
    config = make_config(scoring_func="sigmoid", routed_scaling_factor=2.5)
    compare(config)
    config.apply_routed_scaling_factor_on_output = True
    compare(config)
    config.correction_bias = bias()
    compare(config)
    assert len(set(our_calls)) == 3


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_layer_compiles_into_one_graph_with_our_operator(dynamic):
    config = make_config(
        biased=True, routed_scaling_factor=2.5, apply_routed_scaling_factor_on_output=True, **GROUPS
    )
    compare(config)
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(
        lambda *inputs: topk.select_experts(*inputs, config),
        backend=keep,
        fullgraph=True,
        dynamic=dynamic,
    )
    for tokens in (5, 9):
        with torch.compiler.set_stance("default"):
            ours = compiled(*batch(tokens))
        assert_same_routes(ours, native_select(*batch(tokens), config))
    assert graphs and all("moe_router.route" in code for code in graphs)


def test_routers_are_made_when_a_model_without_a_bias_is_built(tmp_path, caplog):
    import transformers
    from sglang.srt import distributed
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader

    transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=64,
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=24,
        num_experts_per_tok=3,
    ).save_pretrained(tmp_path)
    distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
    distributed.initialize_model_parallel()
    with caplog.at_level(logging.INFO, "moe_router.sglang"):
        model = loader._initialize_model(ModelConfig(str(tmp_path)), LoadConfig())
        model.model.layers[1].mlp.topk(*batch(experts=24))
    (line,) = [message for message in caplog.messages if message.startswith("moe-router")]
    assert "took model.layers.{0,1}.mlp.topk for <Router: 3 of 24 experts" in line


@pytest.mark.parametrize(
    ("prelude", "config", "message"),
    [
        ("", "absent.yaml", "absent.yaml"),
        ("from sglang.srt.layers.moe import topk; del topk.TopKConfig", "auto", "TopKConfig"),
    ],
)
def test_a_wrong_config_or_a_missing_hook_stops_sglang(prelude, config, message):
    script = (
        f"{prelude}\nfrom sglang.srt.plugins import load_plugins; load_plugins(); print('SERVING')"
    )
    result = run_python("-c", script, MOE_ROUTER_CONFIG=config)
    assert result.returncode == 1 and "SERVING" not in result.stdout
    assert message in result.stdout.splitlines()[-1]
