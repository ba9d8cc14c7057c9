"""Random expert layers of real models' sizes, and the kernels that run them."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from moe_router import Projection, Router


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


SHAPES = {
    "granite": Shape(32, 8, 1024, 512),
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
}
# "transposed" is bf16 as gpt-oss's module holds it: interleaved, with biases and its activation.
FLOATS = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "transposed": torch.bfloat16,
}
BLOCKS = {"fp8": (128, 128), "mxfp4": (1, 32), "nvfp4": (1, 16), "int4": (1, 32)}


class Layer(NamedTuple):
    """The rows of `gate_up` are gate's and then up's, unless the format is "transposed"."""

    format: str
    shape: Shape
    gate_up: Projection
    down: Projection

    @property
    def expert_bytes(self) -> float:
        parts = (*self.gate_up, *self.down)
        return sum(each.nbytes for each in parts if isinstance(each, Tensor)) / self.shape.experts


# From hidden states, weights and i32 ids to the output.
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
# It gives None for a layer that it can't run.
Contender = Callable[[Layer], Kernel | None]


def draw_layer(name: str, shape: Shape) -> Layer:
    """Three experts are drawn and repeated, which is quicker. Each layer gets the same values."""
    torch.manual_seed(0)

    def matrices(outputs: int, inputs: int) -> Projection:
        size = 3, outputs, inputs
        if name in FLOATS:
            weight = (torch.randn(size) * inputs**-0.5).to(FLOATS[name])
            return Projection(weight.mT.contiguous() if name == "transposed" else weight)
        n, k = BLOCKS[name]
        scales = 2 ** torch.rand(3, -(-outputs // n), -(-inputs // k)) * inputs**-0.5
        if name == "fp8":
            weight = (torch.randn(size) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
            return Projection(weight, scales=scales / 96, block=(n, k))
        codes = torch.randint(256, (3, outputs, inputs // 2), dtype=torch.uint8)
        stored = {
            "mxfp4": (scales.log2().round() + 125).to(torch.uint8),
            "nvfp4": (scales * 64).to(torch.float8_e4m3fn),
            "int4": (scales / 6).bfloat16(),
        }
        multiplier = torch.full((3,), 1 / 256) if name == "nvfp4" else None
        packed = "int4" if name == "int4" else "fp4"
        return Projection(codes, None, stored[name], (n, k), multiplier, packed)

    def repeated(*parts: Projection) -> Projection:
        def join(pieces: tuple[Any, ...]) -> Any:
            if not isinstance(pieces[0], Tensor):
                return pieces[0]
            axis = 2 if name == "transposed" else 1
            whole = torch.cat(pieces, axis) if pieces[0].ndim == 3 else pieces[0]
            return whole[torch.arange(shape.experts) % 3]

        return Projection(*map(join, zip(*parts, strict=True)))

    gate, up = (matrices(shape.intermediate, shape.hidden) for _ in range(2))
    return Layer(
        name, shape, repeated(gate, up), repeated(matrices(shape.hidden, shape.intermediate))
    )


def ours(router: Router) -> Contender:
    def prepare(layer: Layer) -> Kernel:
        both, down = layer.gate_up, layer.down
        options: dict[str, Any] = {}
        if layer.format == "transposed":
            bias = torch.zeros(both.weight.mT.shape[:2], dtype=torch.bfloat16)
            gate, up = (Projection(both.weight.mT[:, i::2], bias[:, i::2]) for i in (0, 1))
            down = Projection(down.weight.mT, bias.new_zeros(down.weight.mT.shape[:2]))
            options = {"activation": "swiglu_oai", "limit": 7.0, "alpha": 1.702}
        else:
            scales = (None, None) if both.scales is None else both.scales.chunk(2, 1)
            halves = zip(both.weight.chunk(2, 1), scales, strict=True)
            gate, up = (both._replace(weight=weight, scales=grid) for weight, grid in halves)
        return lambda *batch: router.experts(
            *batch, gate_proj=gate, up_proj=up, down_proj=down, **options
        )

    return prepare


def transformers(implementation: str) -> Contender:
    def prepare(layer: Layer) -> Kernel | None:
        if layer.format not in FLOATS:
            return None
        experts, _, hidden, width = layer.shape
        is_oss = layer.format == "transposed"
        config = AutoConfig.for_model(
            "gpt_oss" if is_oss else "qwen3_moe",
            hidden_size=hidden,
            intermediate_size=width,
            moe_intermediate_size=width,
            num_local_experts=experts,
            num_experts=experts,
            experts_implementation=implementation,
        )
        with torch.device("meta"):
            module = (GptOssExperts if is_oss else Qwen3MoeExperts)(config)
        weights = {"gate_up_proj": layer.gate_up.weight, "down_proj": layer.down.weight}
        for name, meta in list(module.named_parameters()):
            given = weights[name] if name in weights else torch.zeros(meta.shape).bfloat16()
            setattr(module, name, torch.nn.Parameter(given, requires_grad=False))
        return lambda x, weights, ids: module(x, ids.long(), weights.to(x.dtype))

    return prepare


def fused_experts_cpu(layer: Layer) -> Kernel | None:
    """The kernel in vLLM's CPU build, on weights in its own layout."""
    methods = {"bf16": "UNQUANT", "fp8": "FP8_W8A16", "mxfp4": "MXFP4"}
    cuts_a_block = layer.format == "fp8" and (layer.shape.intermediate | layer.shape.hidden) % 128
    if find_spec("vllm") is None or layer.format not in methods or cuts_a_block:
        return None
    from vllm import _custom_ops as ops

    both = layer.gate_up, layer.down
    packed = [torch.ops._C.convert_weight_packed(each.weight) for each in both]
    scales = [each.scales for each in both]
    if layer.format == "mxfp4":
        scales = [torch.ops._C.convert_scale_packed(each) for each in scales]
    method = ops.CPUQuantMethod[methods[layer.format]]
    block = [128, 128] if layer.format == "fp8" else None

    def run(hidden: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        output = torch.empty_like(hidden)
        ops.fused_experts_cpu(
            output, hidden, *packed, weights, ids, method, *scales, None, None, block
        )
        return output

    return run


PEERS: dict[str, Contender] = {
    "eager": transformers("eager"),
    "grouped_mm": transformers("grouped_mm"),
    "fused_experts_cpu": fused_experts_cpu,
}
