"""A whole layer's routing and dispatch in a CUDA graph. scripts/gpu-check runs this too."""

import pytest
import torch

from moe_router import Router
from support import DEEPSEEK, assert_same, randn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no cuda device")


def inputs_for(seed, tokens):
    return (
        randn(tokens, 520, seed=seed).bfloat16(),
        0.05 * randn(256, 520, seed=seed + 100).bfloat16(),
        0.05 * randn(256, seed=seed + 200),
        randn(tokens, seed=seed + 300) > 1,
    )


def layer(router, hidden, gate_weight, bias, padding):
    weights, ids = router.route(
        hidden_states=hidden, gate_weight=gate_weight, correction_bias=bias, padding_mask=padding
    )
    plan = router.plan(ids, block_size=16)
    return weights, ids, *plan, router.combine(router.permute(hidden, plan), weights, plan)


@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_a_gpu_graph_follows_new_inputs_and_gives_the_cpus_bits(tokens):
    cpu, gpu = (Router(DEEPSEEK, device=device, exact_gate=True) for device in ("cpu", "cuda"))
    buffers = [tensor.cuda() for tensor in inputs_for(0, tokens)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = layer(gpu, *buffers)
    for seed in (1, 2):
        inputs = inputs_for(seed, tokens)
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        assert_same([output.cpu() for output in outputs], layer(cpu, *inputs))
