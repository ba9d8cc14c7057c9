"""Our experts in models that SGLang's own loader has built and filled."""

import ast
import logging

import checkpoints
import engine_sources
import pytest
import torch
from engine_support import expert_case, expert_outputs, fill_experts
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers import activation
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader import get_model
from sglang.srt.models.mllama4 import Llama4ForConditionalGeneration

from moe_router import RouterError
from moe_router._engines import sglang_experts, sglang_hooks

pytestmark = pytest.mark.usefixtures("sglang_worker")


def load(checkpoint):
    return get_model(
        model_config=ModelConfig(str(checkpoint.folder)),
        load_config=LoadConfig(),
        device_config=DeviceConfig("cpu"),
    )


@pytest.mark.parametrize("checkpoint", checkpoints.CASES, indirect=True)
def test_a_block_gives_what_the_decoded_weights_give(checkpoint, caplog):
    with caplog.at_level(logging.INFO, "moe_router.sglang"):
        block = checkpoints.moe_block(load(checkpoint))
    assert "for <experts, cpu_" in caplog.text
    hidden = checkpoints.hidden_states()
    checkpoints.assert_same_block(block.forward_normal(hidden.clone()), checkpoint, hidden)


@pytest.mark.parametrize("checkpoint", ["minimax_m2 block-fp8"], indirect=True)
@pytest.mark.parametrize(("damage", "cause"), checkpoints.DAMAGE)
def test_a_checkpoint_that_belies_its_config_is_refused(checkpoint, damage, cause):
    checkpoints.rewrite(checkpoint, damage)
    with pytest.raises(RouterError, match=cause):
        load(checkpoint)


def make_layer(config=None, interleaved=False, **flags):
    def build():
        layer = FusedMoE(6, 32, 32, 0, 4, **{"quant_config": config} | flags)
        layer.inference_moe_w13_interleaved = interleaved  # afterwards, as Inkling does
        model = torch.nn.ModuleDict({"experts": layer})
        model.load_weights = None  # we wrap it for a quantized model
        return model

    return sglang_experts.build_model(sglang_hooks._routers, build, config, "cpu")["experts"]


def test_scales_that_llama_4_writes_itself_count_as_loaded():
    layer = make_layer(ModelOptFp8Config(is_checkpoint_fp8_serialized=True))
    for name, shard in ("w13_weight", "w1"), ("w13_weight", "w3"), ("w2_weight", "w2"):
        parameter, ones = getattr(layer, name), torch.ones(32, 32).to(torch.float8_e4m3fn)
        parameter.weight_loader(parameter, ones, name, shard, 0)
    parameters = dict(layer.named_parameters("mlp.experts"))
    model = Llama4ForConditionalGeneration.__new__(Llama4ForConditionalGeneration)

    def write(projection):
        for kind in "weight", "input":
            name = f"mlp.experts.{projection}_{kind}_scale"
            model._handle_expert_scale_params(name, torch.tensor(0.5), parameters, 6, set())

    write("gate_up_proj")
    with pytest.raises(RouterError, match="gave no w2_weight_scale to"):
        layer.quant_method.process_weights_after_loading(layer)
    write("down_proj")
    layer.quant_method.process_weights_after_loading(layer)
    picks = StandardTopKOutput(torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32), None)
    torch.testing.assert_close(layer(torch.ones(1, 32), picks), torch.full((1, 32), 16.0**3))


def test_experts_with_an_mxfp4_config_of_their_own_are_ours():
    own = Mxfp4Config(is_checkpoint_mxfp4_serialized=True)
    layer = make_layer(ModelOptFp8Config(is_checkpoint_fp8_serialized=True), quant_config=own)
    assert layer.quant_method.experts.format.name == "MXFP4"


def test_inklings_interleaved_experts_are_left_or_refused():
    assert not isinstance(make_layer(interleaved=True).quant_method, sglang_experts.MoeRouterMethod)
    with pytest.raises(RouterError, match="inference_moe_w13_interleaved"):
        make_layer(ModelOptFp8Config(is_checkpoint_fp8_serialized=True), interleaved=True)


OAI = {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 2.0}


def clamped_silu(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate.clamp(max=2)) * up.clamp(-2, 2)


@pytest.mark.parametrize(
    ("flags", "sglangs"),
    [
        ({}, activation.SiluAndMul().forward_native),
        ({"routed_scaling_factor": 2.5}, lambda x: 2.5 * activation.SiluAndMul().forward_native(x)),
        ({"apply_router_weight_on_input": True}, activation.SiluAndMul().forward_native),
        ({"activation": "gelu"}, activation.GeluAndMul("none").forward_native),
        ({"activation": "relu2", "is_gated": False}, lambda x: x.relu().square()),
        ({"swiglu_limit": 2.0}, clamped_silu),  # whose kernel is CUDA's
        ({"gemm1_clamp_limit": 2.0}, lambda x: fused_moe._swiglu_silu_clamp_mul(x, 2.0)),
        (OAI, lambda x: fused_moe.swiglu_gpt_oss_sigmoid_alpha(x, 1.5, 2.0)),
        (
            OAI | {"gate_up_interleaved": False},
            lambda x: fused_moe.swiglu_no_interleaved_with_alpha_and_limit(x, 1.5, 2.0),
        ),
        (OAI | {"activation": "situ"}, activation.SituAndMul(1.5, 2.0).forward_native),
    ],
    ids=lambda each: str(each) if isinstance(each, dict) else "",
)
def test_each_activation_is_sglangs_and_an_updated_weight_is_followed(flags, sglangs):
    layer, (hidden, _, weights, ids) = make_layer(**flags), expert_case()
    fill_experts(layer)
    layer.w2_weight.mul_(-2)
    on_input = layer.moe_runner_config.apply_router_weight_on_input
    wanted = expert_outputs(layer, sglangs, hidden, weights, ids, on_input)
    ours = layer(hidden, StandardTopKOutput(weights, ids, None))
    torch.testing.assert_close(ours, wanted, rtol=1e-4, atol=1e-3)


def test_we_know_the_blocks_that_scale_their_experts_outside_cuda():
    found = {
        block.name
        for tree in engine_sources.moe_modules("sglang").values()
        for block in tree.body
        for branch in ast.walk(block)
        if isinstance(branch, ast.If)
        and "not _is_cuda" in ast.unparse(branch.test)
        and "self.routed_scaling_factor" in ast.unparse(branch.body)
    }
    assert "DeepseekV2MoE" in found and found <= sglang_experts.SCALING_BLOCKS


@pytest.mark.parametrize(
    ("amx", "forced", "flags", "ours"),
    [
        (True, None, {}, False),
        (True, True, {}, True),
        (True, None, {"swiglu_limit": 2.0}, True),
        (False, False, {}, False),
        (False, None, {"no_combine": True, "inplace": False}, False),
    ],
)
def test_whose_kernel_runs(amx, forced, flags, ours, monkeypatch):
    monkeypatch.setattr(sglang_experts, "_has_amx", lambda: amx)
    monkeypatch.setattr(sglang_hooks._routers, "replace_experts", forced)
    assert isinstance(make_layer(**flags).quant_method, sglang_experts.MoeRouterMethod) == ours


def test_experts_that_are_forced_on_a_gpu_are_refused(monkeypatch):
    monkeypatch.setattr(sglang_hooks._routers, "replace_experts", True)
    with pytest.raises(RouterError, match="only on a CPU"):
        dict(sglang_hooks.review(sglang_hooks._routers, {"mlp": FusedMoE(6, 32, 32, 0, 4)}, "cuda"))
