"""The exact gate in SGLang's models, each of which has a gate class of its own."""

import logging
import pkgutil

import pytest
import torch
import transformers
from engine_support import compiled_graphs, exact_logits, since
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang_support import TINY, build_model, tiny_qwen

from moe_router._engines import gates, sglang_gates, sglang_hooks

pytestmark = pytest.mark.usefixtures("sglang_worker")


def tiny_glm():
    sizes = {"n_routed_experts": 16, "moe_intermediate_size": 32, "first_k_dense_replace": 0}
    return transformers.Glm4MoeConfig(architectures=["Glm4MoeForCausalLM"], **sizes, **TINY)


def tiny_afmoe():
    """It has no FusedMoE to count its experts by."""
    sizes = {"num_experts": 12, "moe_intermediate_size": 32, "num_dense_layers": 0}
    return transformers.AfmoeConfig(architectures=["AfmoeForCausalLM"], **sizes, **TINY)


@pytest.mark.parametrize(
    ("config", "paired"), [(tiny_qwen, True), (tiny_glm, False), (tiny_afmoe, True)]
)
def test_a_models_gates_give_exact_logits_in_their_own_form(config, paired, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "moe_router.sglang"):
        gate = build_model(config(), tmp_path).model.layers[1].mlp.gate
    assert "took model.layers.{0,1}.mlp.gate for <exact gate, cpu_" in caplog.text
    gate.weight.normal_()
    hidden = torch.randn(9, 64).bfloat16()
    (graph,), (compiled,) = compiled_graphs(gate, [(hidden,)])
    for result in (gate(hidden), compiled):
        assert isinstance(result, tuple) == paired and "moe_router" in graph
        assert torch.equal(result[0] if paired else result, exact_logits(hidden, gate.weight))


def test_an_f32_gate_of_a_bf16_model_is_taken(minimax_m2, tmp_path, caplog):
    with (
        caplog.at_level(logging.INFO, "moe_router.sglang"),
        set_default_torch_dtype(torch.bfloat16),
    ):
        model = build_model(transformers.AutoConfig.from_pretrained(minimax_m2), tmp_path)
    assert model.model.layers[0].block_sparse_moe.gate.weight.dtype == torch.float32
    assert "took model.layers.{0,1}.block_sparse_moe.gate for <exact gate" in caplog.text


def test_a_decoder_layers_other_gates_are_not_mistaken_for_the_routers():
    layer = torch.nn.ModuleDict(
        {
            "moe": torch.nn.Identity(),
            "router": torch.nn.ModuleDict({"proj": torch.nn.Linear(300, 8)}),
            "per_layer_input_gate": torch.nn.Linear(300, 8),
        }
    )
    parts = sglang_gates.take(sglang_hooks._routers, layer, "moe", 8, "cpu", narrow=False)
    assert dict(parts).keys() == {"router.proj"}


class Squashed(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Block(torch.nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def forward(self, x):
        return x @ self.gate.weight.t()


def take(gate, narrow=False):
    parts = sglang_gates.take(sglang_hooks._routers, Block(gate), "", 8, "cpu", narrow=narrow)
    return next(parts)[1]


def test_a_gates_bias_is_added_and_a_block_that_goes_round_its_gate_is_named(caplog):
    gate, hidden = torch.nn.Linear(300, 8), torch.randn(4, 300)
    take(gate)
    assert torch.equal(gate(hidden), exact_logits(hidden, gate.weight, gate.bias))
    assert "cannot make every gate product of Block exact" in caplog.text


@pytest.mark.parametrize(
    ("source", "block", "named"),
    [
        ("kimi_k3", "KimiK3MoE", True),
        ("nemotron_h", "NemotronHMoE", True),
        ("deepseek_v2", "DeepseekV2MoE", False),
        ("qwen3_moe", "Qwen3MoeSparseMoeBlock", False),
    ],
)
def test_the_real_blocks_that_go_round_their_gates_are_found(source, block, named):
    assert gates._reads_weight(pkgutil.resolve_name(f"sglang.srt.models.{source}:{block}")) == named


def test_a_gate_that_is_not_a_plain_product_is_left_with_the_reason():
    assert "Squashed and ours disagree" in take(Squashed(300, 8))
    assert "no linear layer" in take(torch.nn.Identity())
    quantized = torch.nn.Module()
    quantized.weight = torch.zeros(8, 300, dtype=torch.int8)
    assert take(quantized) == "its weight is quantized"


@since("sglang", 1, 0, 1)
@pytest.mark.parametrize("asked", [False, True])
def test_a_block_that_may_take_megagate_is_named(asked, monkeypatch):
    from sglang.srt.models.deepseek_v2 import DeepseekV2MoE

    monkeypatch.setenv("SGLANG_OPT_DEEPGEMM_MEGA_GATE", str(int(asked)))
    assert bool(sglang_hooks._own_routing(DeepseekV2MoE.__new__(DeepseekV2MoE))) == asked
    assert not sglang_hooks._own_routing(Block(torch.nn.Linear(4, 8)))
