"""The exact gate in the place of vLLM's GateLinear."""

import pytest
import torch
from engine_support import compiled_graphs, exact_logits
from vllm.model_executor.layers.fused_moe.experts.cpu_int4_moe import CPUExpertsInt4
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.model_loader import utils as loading

from moe_router._engines import vllm_gates, vllm_hooks

pytestmark = pytest.mark.usefixtures("vllm_config")


def make_gate(**flags):
    gate = GateLinear(600, 24, params_dtype=torch.bfloat16, **flags)
    for parameter in gate.parameters():
        parameter.normal_()
    gate.quant_method.process_weights_after_loading(gate)
    return gate


@pytest.mark.parametrize("bias", [False, True])
def test_the_logits_are_exact_alone_and_in_a_batch_and_follow_the_weight(bias):
    gate, hidden = make_gate(bias=bias), torch.randn(40, 600).bfloat16()
    for _ in range(2):
        logits, returned_bias = gate(hidden)
        assert torch.equal(logits, exact_logits(hidden, gate.weight, gate.bias))
        assert torch.equal(gate(hidden[7:8])[0], logits[7:8]) and returned_bias is None
        gate.weight.mul_(-2)


def test_the_gates_own_flags_hold():
    hidden = torch.randn(3, 600).bfloat16()
    gate = make_gate(bias=True, skip_bias_add=True)
    assert torch.equal(gate(hidden)[0], exact_logits(hidden, gate.weight))
    assert gate(hidden)[1] is gate.bias
    gate = make_gate(out_dtype=torch.bfloat16, return_bias=False)
    assert torch.equal(gate(hidden), exact_logits(hidden, gate.weight).bfloat16())


def test_the_gate_compiles_to_our_operator():
    gate, hidden = make_gate(), torch.randn(3, 600).bfloat16()
    (graph,), ((logits, _),) = compiled_graphs(gate, [(hidden,)])
    assert "moe_router" in graph and torch.equal(logits, gate(hidden)[0])


def test_a_gate_whose_narrow_logits_feed_an_expert_kernel_is_given_back(vllm_config, monkeypatch):
    monkeypatch.setattr(vllm_config.compilation_config, "static_forward_context", {})
    model = loading.initialize_model(vllm_config)
    block = model.model.layers[0].block_sparse_moe
    block.experts.routed_experts.quant_method.experts_cls = CPUExpertsInt4
    block.gate.out_dtype = torch.bfloat16
    first, second = dict(vllm_gates.review(vllm_hooks._routers, model)).values()
    assert "takes logits of the gate's own type" in first
    assert repr(second).startswith("<exact gate, cpu_")


class GoesRoundItsGate(torch.nn.Module):
    def forward(self, x):
        return x @ self.gate.weight.t()


def test_a_block_that_goes_round_its_gate_is_named_without_vllms_experts_too(caplog):
    block = GoesRoundItsGate()
    block.gate = make_gate()
    assert dict(vllm_gates.review(vllm_hooks._routers, block)).keys() == {"gate"}
    assert "cannot make every gate product of GoesRoundItsGate exact" in caplog.text
