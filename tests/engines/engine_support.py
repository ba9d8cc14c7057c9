"""Inputs, comparisons and child processes for the tests of both engines."""

import itertools
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

EXPERTS, TOP_K, TOKENS = 64, 6, 37


def release(engine):
    return tuple(int(part) for part in metadata.version(engine).partition("+")[0].split(".")[:3])


def since(engine, *first):
    reason = f"{engine} has it from {'.'.join(map(str, first))}"
    return pytest.mark.skipif(release(engine) < first, reason=reason)


def batch(tokens=TOKENS, experts=EXPERTS):
    """Hidden states and f32 logits, which do not tie: the engines break ties in no fixed way."""
    generator = torch.Generator().manual_seed(tokens)
    return torch.zeros(tokens, 8), 2 * torch.randn(tokens, experts, generator=generator)


def bias(experts=EXPERTS):
    return 0.1 * torch.randn(experts, generator=torch.Generator().manual_seed(1))


def token_table(vocabulary=50):
    generator = torch.Generator().manual_seed(2)
    table = torch.rand(vocabulary, EXPERTS, generator=generator).argsort()[:, :TOP_K]
    return table.int().contiguous(), torch.randint(vocabulary, (TOKENS,), generator=generator)


def every(**choices):
    """Each combination of the choices, as a dict."""
    for values in itertools.product(*choices.values()):
        flags = dict(zip(choices, values, strict=True))
        yield pytest.param(flags, id="-".join(f"{name}={value}" for name, value in flags.items()))


def assert_same_routes(ours, native, rtol=1e-5):
    """The same experts with the same weights. The engines' order within a row is arbitrary."""
    assert (ours[0].dtype, ours[1].dtype) == (torch.float32, torch.int32)
    our_ids, our_order = ours[1].long().sort(stable=True)
    native_ids, native_order = native[1].long().sort(stable=True)
    assert torch.equal(our_ids, native_ids)
    live = our_ids >= 0
    torch.testing.assert_close(
        ours[0].gather(1, our_order)[live],
        native[0].float().gather(1, native_order)[live],
        rtol=rtol,
        atol=1e-9,
    )


def expert_case(slots_per_token=4, tokens=19, experts=6, hidden=32, width=16):
    """Hidden states, each expert's matrix, and routes with empty slots and a repeated id."""
    generator = torch.Generator().manual_seed(3)
    ids = torch.randint(-1, experts, (tokens, slots_per_token), generator=generator).int()
    ids[ids == 2] = 0  # leaves expert 2 without a slot, and gives expert 0 two blocks
    return (
        torch.randn(tokens, hidden, generator=generator),
        torch.randn(experts, width, hidden, generator=generator),
        torch.rand(ids.shape, generator=generator),
        ids,
    )


def expert_products(hidden, matrices, weights, ids):
    """What an expert kernel must write for each slot: zeros for an empty one."""
    products = torch.einsum("th,tsnh->tsn", hidden.double(), matrices[ids.long()].double())
    return (products * (weights * (ids >= 0))[..., None]).float()


EXPERT_KERNEL = {
    "config": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1},
    "use_fp8_w8a8": False,
    "use_int8_w8a8": False,
    "use_int8_w8a16": False,
    "use_int4_w4a16": False,
    "per_channel_quant": False,
}


def exact_logits(hidden, weight, gate_bias=None):
    from moe_router import Router

    routing = {"num_experts": len(weight), "top_k": 1, "scoring_func": "none", "renormalize": False}
    router = Router(routing=routing, backend="cpu_generic", exact_gate=True)
    gate = router.prepare_gate(weight, gate_bias)
    return router.route(hidden_states=hidden, gate=gate, emit="logits")[2]


def compiled_graphs(function, calls, **options):
    """The graphs that the function compiles into, and what each call of it returns."""
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(function, backend=keep, fullgraph=True, **options)
    with torch.compiler.set_stance("default"):
        return graphs, [compiled(*arguments) for arguments in calls]


def launches(function):
    """The operators that a call runs, without views and allocations, once it is warm."""
    seen = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if not operator.is_view and "empty" not in operator.name():
                seen.append(operator.namespace)
            return operator(*args, **kwargs or {})

    function()
    with Counting():
        function()
    return seen


def run_python(*arguments, prefix=(), **environment):
    return subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=900,
        check=False,
    )


# SGLang and torch listen on every interface, so they get a network that has only loopback.
# The session of its own keeps a failing engine's signals from the tests.
ISOLATED = (
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec setsid -w "$@"',
    "-",
)


def run_isolated(*arguments, **environment):
    probe = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True, check=False)
    if probe.returncode != 0:
        pytest.skip(f"no private network namespace to serve in: {probe.stderr.strip()}")
    return run_python(*arguments, prefix=ISOLATED, **environment)


def serve(engine, model, folder, *options, config="auto"):
    """The process of a whole engine, and what it generated, if anything."""
    result = folder / "result.json"
    result.unlink(missing_ok=True)
    process = run_isolated(
        *(Path(__file__).with_name(f"serve_{engine}.py"), model, result, *options),
        MOE_ROUTER_CONFIG=str(config),
        TRITON_INTERPRET="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        SGLANG_CPU_OMP_THREADS_BIND="0|0",  # or it wants a NUMA node for each rank
        SGLANG_NCCL_SO_PATH="none",  # or two ranks would take torch's NCCL for a GPU
        OMP_NUM_THREADS="1",
    )
    return process, json.loads(result.read_text()) if result.exists() else None


def fill_experts(layer):
    generator = torch.Generator().manual_seed(5)
    for parameter in layer.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator) / 2)
    layer.quant_method.process_weights_after_loading(layer)


def expert_outputs(layer, activation, hidden, weights, ids, on_input=False):
    """A layer's result by plain torch, with the engine's own activation function."""
    inputs = hidden[:, None] * (weights if on_input else torch.ones_like(weights))[..., None]
    first = torch.einsum("tsh,tsnh->tsn", inputs, layer.w13_weight[ids.long()])
    outputs = torch.einsum("tsi,tshi->tsh", activation(first), layer.w2_weight[ids.long()])
    return (outputs * ((1 if on_input else weights) * (ids >= 0))[..., None]).sum(1)
