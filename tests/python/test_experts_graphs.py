"""Router.experts in compiled and exported graphs."""

import pytest
import torch

from moe_router import Projection, Router, _open
from plain_experts import draw_batch, draw_projection
from support import SMALL

pytestmark = pytest.mark.usefixtures("one_thread", "no_grad")


class Layer(torch.nn.Module):
    """A transposed and interleaved gate and up, as gpt-oss has, before MXFP4."""

    def __init__(self, limit=7.0):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.limit = Router(routing=SMALL | {"num_experts": 4}), limit
        both, down = draw_projection("bf16", 4, 64, 64, True), draw_projection("mxfp4", 4, 64, 32)
        self.gate_up = torch.nn.Parameter(both.weight.mT.contiguous())
        self.bias = torch.nn.Parameter(both.bias)
        self.down, self.scales = torch.nn.Buffer(down.weight), torch.nn.Buffer(down.scales)

    def forward(self, hidden):
        gate, up = (Projection(self.gate_up.mT[:, at::2], self.bias[:, at::2]) for at in (0, 1))
        return self.router.experts(
            hidden,
            *self.router.route(hidden[:, :4]),
            gate_proj=gate,
            up_proj=up,
            down_proj=Projection(self.down, scales=self.scales, block=(1, 32), packed="fp4"),
            activation="swiglu_oai",
            limit=self.limit,
            alpha=1.702,
        )


def test_inductor_reads_the_weights_in_place_and_follows_the_activations_parameters(monkeypatch):
    torch.compiler.reset()
    opened, addresses = _open.router_of_graphs, []

    class Watched:
        def __init__(self, *arguments):
            self.router = opened(*arguments)

        def call(self, operation, inputs, *others):
            addresses.append({name: tensor.data_ptr() for name, tensor in inputs.items()})
            return self.router.call(operation, inputs, *others)

    monkeypatch.setattr(_open, "router_of_graphs", Watched)
    compiled = torch.compile(Layer.forward, fullgraph=True, dynamic=True)
    for tokens, limit in ((5, 7.0), (33, 7.0), (5, 0.5)):
        layer, hidden = Layer(limit), draw_batch(tokens)[0]
        assert torch.equal(compiled(layer, hidden), layer(hidden))
        read = [addresses[-1][f"{name}_proj.weight"] for name in ("gate", "up", "down")]
        start = layer.gate_up.data_ptr()
        assert read == [start, start + 2, layer.down.data_ptr()]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_gives_the_same_bits_for_any_batch(tmp_path, strict):
    layer, shapes = Layer(), ({0: torch.export.Dim("tokens", max=1 << 20)},)
    program = torch.export.export(layer, draw_batch(5)[:1], dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    for tokens in (1, 40):
        hidden = draw_batch(tokens)[0]
        assert torch.equal(loaded(hidden), layer(hidden))


def test_a_compiled_call_that_needs_a_gradient_is_refused():
    torch.compiler.reset()
    with torch.enable_grad(), pytest.raises(RuntimeError, match="experts has no gradient"):
        torch.compile(Layer(), backend="aot_eager")(draw_batch(5)[0])
