"""The torch operators: compiling, exporting and tracing."""

import json
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._inductor.utils import run_and_get_code
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from moe_router import InvalidArgumentError, Router, UnsupportedError, _open, grouped_topk
from moe_router._torch import inductor
from support import DEEPSEEK, SMALL, assert_same, randn, run_python

HIDDEN = 24


class Layer(torch.nn.Module):
    """Uses each kind of argument: a prepared gate, a bias, extra outputs and counts."""

    def __init__(self):
        super().__init__()
        self.router = Router(
            routing={**SMALL, "use_correction_bias": True, "num_fused_shared_experts": 1}
        )
        self.gate = self.router.prepare_gate(randn(8, HIDDEN, seed=1), randn(8, seed=2))
        self.register_buffer("bias", 0.1 * randn(8, seed=3))
        self.register_buffer("load", torch.zeros(8, dtype=torch.int32))

    def forward(self, hidden):
        weights, ids, logits = self.router.route(
            hidden_states=hidden,
            gate=self.gate,
            correction_bias=self.bias,
            expert_load=self.load,
            emit=("logits",),
            ids_dtype=torch.int64,
        )
        return weights * 2, ids, *grouped_topk(logits, 2, 1, 2, True, 2.5, self.bias, 1)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_inductor_compiles_one_unbroken_graph_that_follows_a_refreshed_gate():
    eager, layer = Layer(), Layer()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (5, 33, 0):
        hidden = randn(tokens, HIDDEN)
        assert_same(compiled(hidden), eager(hidden))
        for module in (eager, layer):
            module.gate.refresh(randn(8, HIDDEN, seed=tokens), randn(8))
    assert torch.equal(layer.load, eager.load)
    assert layer.load.sum() == 2 * (5 + 33)


def test_inductor_calls_the_binding_itself_also_in_a_branch_and_on_rows_that_the_data_selects():
    router = Router(routing=SMALL)

    def model(logits, flag):
        def counted(logits):
            return router.route(logits, emit="expert_load")[2]

        load = torch.cond(flag, counted, lambda logits: counted(-logits), (logits,))
        return load, *router.route(logits[logits[:, 0] > 0])

    inputs = randn(9, 8), torch.tensor(False)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), *inputs)
    logits = inputs[0]
    wanted = router.route(-logits, emit="expert_load")[2], *router.route(logits[logits[:, 0] > 0])
    assert_same(found, wanted)
    assert code.count("('route', {'logits': ") == 3


def test_code_that_was_compiled_for_one_gpu_calls_the_router_of_its_tensors_gpu(monkeypatch):
    def router_of(_settings, index):
        return SimpleNamespace(call=lambda *_: index)

    monkeypatch.setattr(_open, "router_of_graphs", router_of)
    call = inductor.bind_to_inputs("{}")
    for index in (0, 1):
        logits = SimpleNamespace(device=torch.device("cuda", index))
        assert call("route", {"logits": logits}, {}, {}) == index


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_route_writes_to_the_callers_buffers(whole):
    router, logits = Router(routing=SMALL), randn(5, 8)
    weights, ids, load = torch.zeros(5, 3), torch.zeros(5, 2).long(), torch.ones(8).int()

    @torch.compile(fullgraph=True, backend="inductor" if whole else "aot_eager")
    def route(logits, weights, ids, load):
        return router.route(logits, expert_load=load, out=(weights[:, 1:] if whole else None, ids))

    found, wanted = route(logits, weights, ids, load), router.route(logits, ids_dtype=torch.int64)
    assert_same(found, wanted)
    assert_same((weights[:, 1:] if whole else found[0], ids), wanted)
    assert load.sum() == 8 + 10


@pytest.mark.slow
def test_inductors_cpp_wrapper_calls_the_operator():
    router, logits = Router(routing=SMALL), randn(5, 8)
    compiled = torch.compile(router.route, fullgraph=True, options={"cpp_wrapper": True})
    assert_same(compiled(logits), router.route(logits))


def test_rocm_is_told_that_amd_gpus_are_not_served(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for settings in (
        {"device": "cuda"},
        {"backend": "cuda"},
        {"device": "cuda:1", "backend": "cuda"},
    ):
        with pytest.raises(UnsupportedError, match="AMD GPUs are not served"):
            Router(routing=SMALL, **settings)


def test_layers_and_batch_sizes_share_one_graph():
    counter = CompileCounter()
    compiled = torch.compile(Layer.forward, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (3, 17, 300):
        layer, hidden = Layer(), randn(tokens, HIDDEN)
        layer.gate.refresh(randn(8, HIDDEN, seed=tokens), randn(8))
        assert_same(compiled(layer, hidden), layer(hidden))
    assert counter.frame_count == 1


def test_exported_graphs_and_pickles_work_in_a_fresh_process(tmp_path):
    shapes = ({0: torch.export.Dim("tokens", min=0)},)
    # torch 2.6 can export a prepared gate only with strict=False.
    for strict in (False, torch.__version__ >= "2.7"):
        program = torch.export.export(
            Layer(), (randn(5, HIDDEN),), dynamic_shapes=shapes, strict=strict
        )
        torch.export.save(program, tmp_path / f"{strict}.pt2")
    layer, batches = Layer(), [randn(tokens, HIDDEN) for tokens in (0, 1, 9)]
    with open(tmp_path / "calls.pickle", "wb") as file:
        pickle.dump((layer.router, [(hidden, layer(hidden)) for hidden in batches]), file)
    run_python(
        """
        import glob, pickle
        import moe_router  # first, so that it must wait for torch
        import torch

        modules = [torch.export.load(path).module() for path in glob.glob("*.pt2")]
        assert modules
        router, calls = pickle.load(open("calls.pickle", "rb"))
        assert router.routing["num_experts"] == 8
        for module in modules:
            for hidden, wanted in calls:
                torch.testing.assert_close(module(hidden), wanted, rtol=0, atol=0)
            assert module.load.sum() == 20
        """,
        cwd=tmp_path,
    )


def route_arguments(router, keep_gate=False, emit="", i64_ids=False, **tensors):
    schema = torch.ops.moe_router.route.default._schema.arguments
    named = [tensors.get(argument.name) for argument in schema[1:-3]]
    return json.dumps(router.config), *named, keep_gate, emit, i64_ids


@pytest.mark.parametrize("tokens", [0, 5])
def test_the_operators_pass_opcheck(tokens):
    router = Router(routing={**SMALL, "num_fused_shared_experts": 2, "num_physical_experts": 11})
    from_logits = route_arguments(
        router,
        logits=randn(tokens, 16).bfloat16()[:, 4:12],
        padding_mask=randn(tokens) > 0,
        emit="packed,expert_load,logical_ids",
    )
    from_hidden_states = route_arguments(
        router,
        hidden_states=randn(tokens, HIDDEN),
        gate_weight=randn(8, HIDDEN),
        keep_gate=True,
        emit="logits",
        i64_ids=True,
    )
    for arguments in (from_logits, from_hidden_states):
        torch.library.opcheck(torch.ops.moe_router.route.default, arguments)
    torch.library.opcheck(
        torch.ops.moe_router.grouped_topk.default, (randn(tokens, 8), 2, 1, 2, True, 2.5, randn(8))
    )


def test_the_operators_gate_follows_its_tensors():
    router, hidden, weight, bias = Router(routing=SMALL), randn(3, 4), randn(8, 4), randn(8)
    tensors = {"hidden_states": hidden, "gate_weight": weight, "gate_bias": bias}
    arguments = route_arguments(router, keep_gate=True, emit="logits", **tensors)
    for _ in range(2):
        logits = torch.ops.moe_router.route(*arguments)[2]
        torch.testing.assert_close(logits, hidden @ weight.T + bias)
        weight.data.neg_()  # which torch's version counter misses


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracing_real_tensors_records_the_call_and_not_its_answer(pre_dispatch):
    router = Router(routing=SMALL)
    traced = make_fx(lambda logits: router.route(logits), pre_dispatch=pre_dispatch)(randn(4, 8))
    assert_same(traced(randn(4, 8, seed=1)), router.route(randn(4, 8, seed=1)))


def test_fake_and_meta_tensors_get_their_shapes():
    router = Router(DEEPSEEK)
    for context in (FakeTensorMode(), torch.device("meta")):
        with context:
            logits, bias = torch.empty(5, 256), torch.empty(256)
        routed = router.route(logits, correction_bias=bias)
        for weights, ids in (routed, grouped_topk(logits, 8, 4, 8, True, 2.5, bias, 1)):
            assert (weights.shape, weights.dtype) == ((5, 8), torch.float32)
            assert (ids.shape, ids.dtype) == ((5, 8), torch.int32)
            assert (type(ids), ids.device) == (type(logits), logits.device)


def test_a_subclass_sees_the_call():
    class Marked(torch.Tensor):
        pass

    router, logits = Router(routing=SMALL), randn(3, 8)
    outputs = router.route(logits.as_subclass(Marked))
    assert type(outputs[0]) is Marked
    assert_same([output.as_subclass(torch.Tensor) for output in outputs], router.route(logits))


def test_a_wrong_expert_load_is_refused_on_the_operators_path_too():
    with pytest.raises(InvalidArgumentError, match="expert_load"):
        Router(routing=SMALL).route(randn(3, 8).requires_grad_(), expert_load=torch.zeros(8))


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_gpu_gives_the_cpus_bits_on_torchs_current_stream(kind):
    gpu = getattr(torch, kind)
    if not gpu.is_available():
        pytest.skip(f"torch has no {kind} device here")
    router, logits, bias = Router(DEEPSEEK, device=kind), randn(4096, 256), randn(256, seed=1)
    wanted = Router(DEEPSEEK).route(logits, correction_bias=bias)
    for route in (router.route, torch.compile(router.route, fullgraph=True, backend="aot_eager")):
        with gpu.stream(gpu.Stream()):
            late = logits.to(kind)
            for _ in range(200):  # keeps this stream busy, so that any other would read too soon
                late = -late
            assert_same([out.cpu() for out in route(late, correction_bias=bias.to(kind))], wanted)
    with pytest.raises(InvalidArgumentError, match="correction_bias is on cpu"):
        router.route(logits.to(kind), correction_bias=bias)
