"""SGLang's own select_experts and HashTopK, with the adapter and without."""

import dataclasses
import inspect
import logging

import pytest
import torch
from engine_support import (
    EXPERTS,
    TOP_K,
    assert_same_routes,
    batch,
    bias,
    compiled_graphs,
    every,
    run_python,
    token_table,
)
from sglang.srt.environ import envs
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang_support import (
    GROUPS,
    OLDEST,
    build_model,
    compare,
    make_config,
    make_hash_layer,
    native_select,
    tiny_qwen,
)

from moe_router import Router
from moe_router._engines import hooking, sglang_release
from moe_router._engines.sglang_rules import TopKLayer

pytestmark = pytest.mark.usefixtures("sglang_worker")

SCALING = {
    "routed_scaling_factor": (1.0, 2.5),
    "apply_routed_scaling_factor_on_output": (False, True),
}


def test_this_release_has_every_name_that_we_use():
    assert hooking.features_off == {}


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
    if OLDEST and flags["apply_routed_scaling_factor_on_output"]:
        pytest.skip("SGLang's torch code scales without groups from 0.5.23")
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
    scales_or_shares = flags["apply_routed_scaling_factor_on_output"] or flags["shared"]
    assert len(our_calls) == (not (OLDEST and scales_or_shares and not flags["renormalize"]))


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
    rule = TopKLayer(
        "cuda",
        EXPERTS,
        TOP_K,
        shared_slots=shared,
        scoring_func=flags["scoring_func"],
        renormalize=flags["renormalize"],
        biased=True,
        factor=flags["routed_scaling_factor"],
        factor_in_weights=flags["apply_routed_scaling_factor_on_output"],
        paths_agree=not OLDEST,
    ).rule()
    if OLDEST and shared and not flags["renormalize"]:
        assert "by another rule" in rule
        return
    hidden, logits = batch(5)
    assert_same_routes(
        Router(routing=rule.routing).route(logits, correction_bias=bias()),
        topk.biased_topk_jit_kernel_impl(hidden, logits, bias(), TOP_K + shared, **flags),
    )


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
    shared = 0 if flags["scaled"] else flags["shared"]
    layer = make_hash_layer(
        shared,
        scoring_func=flags["scoring_func"],
        apply_routed_scaling_factor_on_output=flags["scaled"],
    )
    table, tokens = token_table()
    layer.tid2eid.copy_(table)
    taken = not (shared and flags["scoring_func"] == "softmax")
    with envs.SGLANG_OPT_USE_FUSED_HASH_TOPK.override(fused and taken):
        ours = layer(*batch(), tokens)
    assert len(our_calls) == taken
    monkeypatch.setattr(type(layer), "_forward_torch", inspect.unwrap(type(layer)._forward_torch))
    with envs.SGLANG_OPT_USE_FUSED_HASH_TOPK.override(False):
        assert_same_routes(ours, layer(*batch(), tokens))


def last_experts(gating_output, topk, **_):
    ids = torch.arange(EXPERTS - topk, EXPERTS, dtype=torch.int32).repeat(len(gating_output), 1)
    return gating_output.gather(1, ids.long()), ids


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"custom_routing_function": last_experts}, "its own routing function"),
        ({"shared": 1, **GROUPS}, "weighs its shared expert per token"),
    ],
)
def test_what_we_cannot_reproduce_stays_with_sglang_and_is_logged_once(
    flags, reason, our_calls, caplog
):
    for _ in range(2):
        compare(make_config(**flags))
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


def test_a_bias_may_be_one_row_as_ernies_is(our_calls):
    config = make_config(biased=True)
    expected = native_select(*batch(), config)
    config.correction_bias = config.correction_bias[None]
    assert_same_routes(topk.select_experts(*batch(), config), expected)
    assert len(our_calls) == 1


@pytest.mark.parametrize("runner", [MoeRunnerBackend.TRITON, MoeRunnerBackend.FLASHINFER_MXFP4])
@pytest.mark.parametrize("scoring_func", ["sigmoid", "sqrtsoftplus"])
def test_ids_are_packed_only_where_sglang_packs_them(runner, scoring_func, monkeypatch):
    layer = topk.TopK(TOP_K, layer_id=0, scoring_func=scoring_func, fused_gate_packed_ids=True)
    if OLDEST:
        monkeypatch.setattr(topk, "get_moe_runner_backend", lambda: runner)
    else:
        layer.bind_runner_backend(runner)
    monkeypatch.setattr(topk, "_is_cuda", True)
    asked = layer.topk_config.fused_gate_packed_ids
    packs = topk._fused_gate_emits_packed_ids(scoring_func, 0, None, False, asked)
    assert sglang_release.wants_packed(layer.topk_config) == packs


@pytest.mark.parametrize("flags", [{}, GROUPS, {"biased": True}, {"scoring_func": "sigmoid"}])
def test_loras_fused_pack_is_for_plain_softmax_alone(flags, monkeypatch):
    monkeypatch.setattr(topk, "_SGLANG_EXPERIMENTAL_LORA_OPTI", True)
    monkeypatch.setenv("SGLANG_EXPERIMENTAL_LORA_OPTI", "1")
    monkeypatch.setenv("SGLANG_OPT_LORA_FUSED_TOPK_PACK", "1")
    assert sglang_release.wants_packed(make_config(**flags)) == (not flags)


def test_a_flag_that_changes_between_calls_is_followed(our_calls):
    config = make_config(scoring_func="sigmoid", routed_scaling_factor=2.5, **GROUPS)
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
    calls = [batch(5), batch(9)]
    graphs, results = compiled_graphs(
        lambda *inputs: topk.select_experts(*inputs, config), calls, dynamic=dynamic
    )
    for ours, inputs in zip(results, calls, strict=True):
        assert_same_routes(ours, native_select(*inputs, config))
    assert graphs and all("moe_router" in code for code in graphs)


def test_every_router_is_made_when_a_model_without_a_bias_is_built(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "moe_router.sglang"):
        model = build_model(tiny_qwen(20), tmp_path)  # another test's model is logged already
        model.model.layers[1].mlp.topk(*batch(experts=20))
    (line,) = [message for message in caplog.messages if message.startswith("moe-router")]
    assert "took model.layers.{0,1}.mlp.topk for <Router: 3 of 20 experts" in line
    assert "took moe_align_block_size for <plan, cpu_" in line


LOAD = "from sglang.srt.plugins import load_plugins; load_plugins()"


def test_a_missing_way_in_stops_sglang():
    script = f"from {topk.__package__} import topk; del topk.TopKConfig\n{LOAD}; print('SERVING')"
    result = run_python("-c", script, MOE_ROUTER_CONFIG="auto")
    assert result.returncode == 1 and "SERVING" not in result.stdout
    assert "TopKConfig" in result.stdout.splitlines()[-1]


WITHOUT_NAMES = f"""
import logging, torch
from {topk.__package__} import hash_topk, topk
import {topk.__package__}.fused_moe_triton.layer, sglang.srt.multimodal.dsv41.vl_routing
del hash_topk.HashTopK._forward_xpu, topk.StandardTopKOutputPacked
logging.basicConfig(level=logging.INFO)
{LOAD}
topk.select_experts(torch.zeros(1, 4), torch.randn(1, 8), topk.TopKConfig(2))
"""


def test_other_missing_names_turn_off_only_their_features():
    result = run_python("-c", WITHOUT_NAMES, MOE_ROUTER_CONFIG="auto")
    assert result.returncode == 0, result.stdout
    assert "for <Router: 2 of 8" in result.stdout and result.stdout.count("does without") == 2
    assert "does without the hash layers' _forward_xpu" in result.stdout
    assert "does without padding, placement and packed ids in our launch" in result.stdout
