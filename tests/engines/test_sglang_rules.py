"""The models' own routing functions and second biases, against SGLang's real code."""

import functools
import importlib
import inspect
from types import MethodType, SimpleNamespace

import pytest
import torch
from engine_support import (
    EXPERTS,
    TOKENS,
    assert_same_routes,
    batch,
    bias,
    compiled_graphs,
    every,
    launches,
    since,
)
from sglang.srt.layers.moe import topk
from sglang.srt.multimodal.dsv41 import vl_routing
from sglang_support import GROUPS, OLDEST, compare, make_config, native_select

pytestmark = pytest.mark.usefixtures("sglang_worker")


def model(name):
    return importlib.import_module(f"sglang.srt.models.{name}")


def afmoe(score_func="sigmoid"):
    function = model("afmoe").AfmoeMoE._custom_routing_function
    return functools.partial(function, score_func=score_func, expert_bias=bias())


def gemma():
    sizes = {"num_experts": EXPERTS, "top_k_experts": 6, "moe_intermediate_size": 8}
    block = model("gemma4_causal").Gemma4MoE(8, 0, SimpleNamespace(hidden_size=8, **sizes))
    block.per_expert_scale.copy_(1 + bias())
    return block.topk.topk_config.custom_routing_function


def intern(groups):
    layer = model("interns1pro").InternS1ProTextDecoderLayer
    owner = SimpleNamespace(router_n_groups=groups, get_group_offsets=layer.get_group_offsets)
    return MethodType(layer._custom_routing_function, owner)


def nemotron():
    return functools.partial(model("nemotron_shortcut").route_logit_space, bias=10 * bias())


FUNCTIONS = [
    pytest.param(lambda: model("llama4").Llama4MoE.custom_routing_function, 1, False, id="llama4"),
    pytest.param(lambda: model("cohere2_moe").cohere2_sigmoid_topk, 6, False, id="cohere2"),
    pytest.param(lambda: model("phimoe").phimoe_routing_function, 2, False, id="phi"),
    pytest.param(afmoe, 6, True, id="afmoe"),
    pytest.param(gemma, 6, True, id="gemma4"),
    pytest.param(lambda: intern(4), 8, True, id="intern"),
    pytest.param(nemotron, 6, True, id="nemotron", marks=since("sglang", 1, 0)),
]


@pytest.mark.parametrize(("function", "top_k", "renormalize"), FUNCTIONS)
@pytest.mark.parametrize("scaled", [False, pytest.param(True, marks=since("sglang", 0, 5, 23))])
def test_a_known_function_is_taken_and_gives_its_own_routes(
    function, top_k, renormalize, scaled, our_calls
):
    config = make_config(
        custom_routing_function=function(),
        top_k=top_k,
        renormalize=renormalize,
        routed_scaling_factor=2.5,
        apply_routed_scaling_factor_on_output=scaled,
    )
    with torch.inference_mode():
        compare(config)
    our_calls.clear()
    ours = compare(config, num_token_non_padded=torch.tensor(30))
    assert our_calls
    (graph,), (compiled,) = compiled_graphs(lambda *x: topk.select_experts(*x, config), [batch()])
    assert "moe_router" in graph and torch.equal(compiled.topk_ids[:30], ours.topk_ids[:30])


def test_groks_function_computes_the_gate_too(our_calls):
    function = functools.partial(model("grok").fused_moe_router_shim, 30.0)
    config = make_config(custom_routing_function=function, top_k=2, renormalize=False)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(5, 256, generator=generator), torch.randn(8, 256, generator=generator)
    topk.select_experts(*inputs, config)
    our_calls.clear()
    assert_same_routes(topk.select_experts(*inputs, config), native_select(*inputs, config), 1e-3)
    assert our_calls[0].config["exact_gate"]


def test_a_known_function_that_computes_something_else_is_left(our_calls, caplog):
    config = make_config(custom_routing_function=afmoe("softmax"))
    compare(config)
    our_calls.clear()
    compare(config)
    assert not our_calls and "and ours disagree on trial rows" in caplog.text


@pytest.mark.parametrize("groups", [{}, GROUPS])
@pytest.mark.parametrize("shared", [0, 1])
def test_each_token_can_have_its_own_bias(groups, shared, our_calls):
    config = make_config(scoring_func="sigmoid", shared=shared, routed_scaling_factor=2.5, **groups)
    compare(config, dynamic_expert_bias=batch()[1].flip(0) / 10)
    assert len(our_calls) == 1


@pytest.mark.parametrize("flags", list(every(shared=(0, 1), images=(False, True), scaled=(0, 1))))
def test_deepseek_v41s_image_rows_pick_with_their_own_bias(flags, our_calls):
    layer = topk.TopK(6, layer_id=0)
    layer.topk_config = make_config(
        biased=True,
        shared=flags["shared"],
        scoring_func="sqrtsoftplus",
        routed_scaling_factor=1.5,
        apply_routed_scaling_factor_on_output=flags["scaled"],
    )
    moe = SimpleNamespace(
        topk=layer,
        layer_id=0,
        config=SimpleNamespace(image_token_id=3),
        gate=SimpleNamespace(
            e_score_correction_bias=bias(), e_score_correction_bias_vl=-5 * bias()
        ),
    )
    inputs = moe, batch()[1], torch.arange(TOKENS) % 6 if flags["images"] else None
    inputs += () if OLDEST else (torch.tensor(30),)
    ours = vl_routing.vision_topk(*inputs)
    assert_same_routes(ours, inspect.unwrap(vl_routing.vision_topk)(*inputs))
    assert len(our_calls) == 1
    if not OLDEST:  # which takes the steps after the pick itself, outside CUDA
        assert launches(lambda: vl_routing.vision_topk(*inputs)) == ["moe_router"]
