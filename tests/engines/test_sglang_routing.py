"""SGLang's own select_experts and HashTopK, with the adapter and without."""

import dataclasses
import inspect
import logging
from functools import partial
from types import SimpleNamespace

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
    run_isolated,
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

from moe_router import Router, UnsupportedError
from moe_router._engines import formulas, hooking, sglang_hooks, sglang_release, sglang_select
from moe_router._engines.routers import Routers
from moe_router._engines.sglang_layers import Site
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
    assert "moe_align_block_size" not in line


@pytest.fixture
def bypassed_model(tmp_path, monkeypatch):
    """As on a GPU whose expert kernel routes, with routers that a CPU can open."""
    model = build_model(tiny_qwen(28), tmp_path)
    routers = Routers({}, logging.getLogger("moe_router.sglang"))
    decide = routers.decide
    routers.decide = lambda layer: decide(layer._replace(device="cpu"))
    monkeypatch.setattr(sglang_hooks, "_routers", routers)
    monkeypatch.setattr(
        sglang_release.context, "get_device", lambda: SimpleNamespace(device="cuda")
    )
    for layer in model.model.layers:
        layer.mlp.topk.topk_config.output_format = topk.TopKOutputFormat.BYPASSED
    return model


def test_a_bypassed_layer_has_its_router_for_the_batches_that_sglang_routes(
    bypassed_model, monkeypatch, our_calls
):
    parts, routers = sglang_hooks._take_model(bypassed_model), sglang_hooks._routers
    assert parts["model.layers.0.mlp.topk"].startswith("its expert kernel routes by itself")
    made = list(routers._decided.values())
    select = partial(sglang_select.select_experts, routers, inspect.unwrap(topk.select_experts))
    monkeypatch.setattr(topk, "select_experts", select)
    config = bypassed_model.model.layers[0].mlp.topk.topk_config
    topk.BypassedTopKOutput(*batch(experts=28), config).to_standard(0)
    assert list(routers._decided.values()) == made and our_calls[0] in made


def test_always_route_refuses_a_bypassed_layer_and_names_a_kernel(bypassed_model):
    sglang_hooks._routers.always_route = True
    with pytest.raises(UnsupportedError, match=r"layers\.0\.mlp.*flashinfer_trtllm_routed"):
        sglang_hooks._take_model(bypassed_model)


@pytest.mark.parametrize("own_function", [False, True])
def test_an_offloaded_bias_is_copied_to_the_logits_device(own_function, monkeypatch):
    router = SimpleNamespace(route=lambda logits, correction_bias: correction_bias)
    logits, config = batch()[1].to("meta"), make_config(biased=True)
    formula = formulas.Formula({}, correction_bias=(config, "correction_bias"))
    site = Site(router, TopKLayer("meta", EXPERTS, TOP_K), formula if own_function else None)
    monkeypatch.setattr(sglang_select, "_site", lambda *_: site)

    def sglangs(hidden, logits, config):
        return config.custom_routing_function(hidden, logits)

    assert sglang_select.select_experts(None, sglangs, logits, logits, config).is_meta


LOAD = "from sglang.srt.plugins import load_plugins; load_plugins()"


@pytest.mark.slow
def test_the_ray_engine_is_refused_since_its_actors_load_no_plugin(minimax_m2):
    script = f"""
import sys
from unittest import mock
from sglang.srt.entrypoints import engine
for name in ("ray", "ray.util", "ray.util.placement_group", "ray.util.scheduling_strategies"):
    sys.modules[name] = mock.MagicMock()
{LOAD}
from sglang.srt.ray.engine import RayEngine
RayEngine(model_path={str(minimax_m2)!r}, device="cpu", attention_backend="torch_native")
"""
    result = run_isolated("-c", script, MOE_ROUTER_CONFIG="auto")
    assert result.returncode != 0 and "Start SGLang without --use-ray" in result.stdout


@pytest.mark.slow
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


@pytest.mark.slow
def test_other_missing_names_turn_off_only_their_features():
    result = run_python("-c", WITHOUT_NAMES, MOE_ROUTER_CONFIG="auto")
    assert result.returncode == 0, result.stdout
    assert "for <Router: 2 of 8" in result.stdout and result.stdout.count("does without") == 2
    assert "does without the hash layers' _forward_xpu" in result.stdout
    assert "does without padding, placement and packed ids in our launch" in result.stdout
