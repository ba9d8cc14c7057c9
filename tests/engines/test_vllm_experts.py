"""Our experts in models that vLLM's own loader has built and filled."""

from functools import partial

import checkpoints
import pytest
import torch
from engine_support import compiled_graphs, expert_case, expert_outputs, fill_experts
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.model_loader import get_model

from moe_router import RouterError
from moe_router._engines import vllm_experts, vllm_hooks, vllm_release

pytestmark = pytest.mark.usefixtures("vllm_config")


def load(checkpoint, **options):
    arguments = EngineArgs(
        str(checkpoint.folder), skip_tokenizer_init=True, enforce_eager=True, **options
    )
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        return get_model(vllm_config=config), config


def run_block(model, config, hidden):
    with set_forward_context(None, config):
        return checkpoints.moe_block(model)(hidden)


@pytest.mark.parametrize("checkpoint", checkpoints.CASES, indirect=True)
def test_a_block_gives_what_the_decoded_weights_give(checkpoint, caplog):
    model, config = load(checkpoint)
    assert "for <experts, cpu_" in caplog.text
    hidden = checkpoints.hidden_states()
    checkpoints.assert_same_block(run_block(model, config, hidden), checkpoint, hidden)


@pytest.mark.parametrize("checkpoint", ["minimax_m2 block-fp8"], indirect=True)
@pytest.mark.parametrize(("damage", "cause"), checkpoints.DAMAGE)
def test_a_checkpoint_that_belies_its_config_is_refused(checkpoint, damage, cause):
    checkpoints.rewrite(checkpoint, damage)
    with pytest.raises(RouterError, match=cause):
        load(checkpoint)


@pytest.fixture
def make_layer(vllm_config, monkeypatch):
    def make(**flags):
        monkeypatch.setattr(vllm_config.compilation_config, "static_forward_context", {})
        if flags.get("activation", "").endswith("_no_mul"):
            flags["ckpt_names"] = "up_proj", "down_proj", None
        return FusedMoEFactory(6, 4, 32, 32, prefix="experts", **flags).routed_experts

    return make


@pytest.mark.parametrize(
    ("flags", "vllms"),
    [
        ({}, activation.SiluAndMul),
        ({"apply_router_weight_on_input": True}, activation.SiluAndMul),
        ({"activation": "gelu"}, activation.GeluAndMul),
        ({"activation": "gelu_tanh"}, partial(activation.GeluAndMul, "tanh")),
        ({"activation": "relu2_no_mul"}, activation.ReLUSquaredActivation),
        ({"swiglu_limit": 2.0}, partial(activation.SiluAndMulWithClamp, 2.0)),
        ({"activation": "swigluoai"}, activation.SwigluOAIAndMul),
        ({"activation": "swiglustep"}, activation.SwigluStepAndMul),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 2.0,
                "swiglu_alpha": 1.5,
                "swiglu_beta": 1.0,
            },
            partial(activation.SiluAndMulWithClamp, 2.0, 1.5, 1.0),
        ),
        (
            {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
            partial(activation.SituAndMul, 2.0, 3.0),
        ),
    ],
    ids=lambda each: str(each) if isinstance(each, dict) else "",
)
def test_each_activation_is_vllms_and_an_updated_weight_is_followed(flags, vllms, make_layer):
    layer, (hidden, _, weights, ids) = make_layer(**flags), expert_case()
    fill_experts(layer)
    layer.w2_weight.mul_(-2)
    on_input = layer.apply_router_weight_on_input
    wanted = expert_outputs(layer, vllms().forward_native, hidden, weights, ids, on_input)
    ours = layer.forward_modular(hidden, weights, ids)
    torch.testing.assert_close(ours, wanted, rtol=1e-4, atol=1e-3)


def test_a_layer_compiles_to_our_operator(make_layer):
    layer, (hidden, _, weights, ids) = make_layer(), expert_case()
    fill_experts(layer)
    (graph,), (output,) = compiled_graphs(layer.forward_modular, [(hidden, weights, ids)])
    assert "moe_router" in graph and torch.equal(
        output, layer.forward_modular(hidden, weights, ids)
    )


def review(layer):
    layers = vllm_experts.layers_of(torch.nn.ModuleDict({"mlp": layer}))
    return dict(vllm_hooks.review(vllm_hooks._routers, layers, "cpu"))


@pytest.mark.parametrize(
    ("forced", "flags", "ours"),
    [(None, {}, False), (True, {}, True), (None, {"swiglu_limit": 2.0}, True)],
)
def test_with_amx_vllm_keeps_what_its_kernel_gets_right(
    forced, flags, ours, make_layer, monkeypatch
):
    monkeypatch.setattr(vllm_release, "has_amx", lambda: True)
    monkeypatch.setattr(vllm_hooks._routers, "replace_experts", forced)
    layer = make_layer(**flags)
    assert isinstance(layer.quant_method, vllm_experts.MoeRouterMethod) == ours
    (outcome,) = review(layer).values()
    assert ("<experts, cpu_" if ours else "has a kernel for this CPU") in repr(outcome)


def test_an_activation_that_we_lack_is_left_or_if_forced_refused(make_layer, monkeypatch):
    layer = make_layer(activation="gelu", swiglu_limit=2.0)
    assert "we lack its activation, gelu with limit 2.0" in review(layer)["mlp's weights"]
    monkeypatch.setattr(vllm_hooks._routers, "replace_experts", True)
    with pytest.raises(RouterError, match=r"sets replace_experts.*we lack its activation"):
        review(layer)


def test_a_method_that_something_else_has_replaced_is_refused(make_layer):
    layer = make_layer()
    layer.quant_method = object()
    with pytest.raises(RouterError, match="object has replaced our method in mlp"):
        review(layer)
