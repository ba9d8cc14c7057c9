"""Random expert weights in each published format, and what `experts` should give, in float64."""

import torch
from torch.nn import functional

from moe_router import Projection

FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# The element, the block and the scales' type. A block size of 0 is the whole axis.
QUANTIZED = {
    "fp8-block": ("fp8", (128, 128), "f32"),
    "fp8-block-e8m0": ("fp8", (128, 128), "e8m0"),
    "fp8-channel": ("fp8", (1, 0), "bf16"),
    "fp8-tensor": ("fp8", (0, 0), "f32"),
    "mxfp8": ("fp8", (1, 32), "e8m0"),
    "mxfp4": ("fp4", (1, 32), "e8m0"),
    "nvfp4": ("fp4", (1, 16), "e4m3"),
    "int4": ("int4", (1, 32), "bf16"),
}
FORMATS = [*FLOATS, *QUANTIZED]
BOUNDS = {torch.bfloat16: 7e-3, torch.float16: 9e-4, torch.float32: 1e-5}
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E2M1 = torch.cat([_MAGNITUDES, -_MAGNITUDES])


def draw_projection(name, experts, outputs, inputs, bias=False, block=None):
    """Its outputs have a spread of about 1, and each block has a scale of its own."""
    shape = experts, outputs, inputs
    bias = torch.randn(shape[:2]).bfloat16() if bias else None
    if name in FLOATS:
        return Projection((torch.randn(shape) * inputs**-0.5).to(FLOATS[name]), bias)
    element, usual_block, scale_type = QUANTIZED[name]
    n, k = block or (usual_block[0] or outputs, usual_block[1] or inputs)
    if element == "fp8":
        weight, spread = (torch.randn(shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn), 64
    else:
        weight, spread = torch.randint(256, (experts, outputs, inputs // 2), dtype=torch.uint8), 4
    grid = experts, -(-outputs // n), -(-inputs // k)
    scales, multiplier = 2 ** (torch.rand(grid) * 3 - 2) * inputs**-0.5 / spread, None
    if scale_type == "e8m0":
        scales = (scales.log2().round() + 127).to(torch.uint8)
    elif scale_type == "e4m3":
        multiplier = (torch.rand(experts) + 1) * scales.max() / 400
        scales = (scales / multiplier[:, None, None]).to(torch.float8_e4m3fn)
    else:
        scales = scales.to(FLOATS[scale_type])
    packed = None if element == "fp8" else element
    return Projection(weight, bias, scales, (n, k), multiplier, packed)


def draw_layer(name, experts=4, hidden=64, intermediate=48, **more):
    return {
        "gate_proj": draw_projection(name, experts, intermediate, hidden, **more),
        "up_proj": draw_projection(name, experts, intermediate, hidden, **more),
        "down_proj": draw_projection(name, experts, hidden, intermediate, **more),
    }


def draw_batch(tokens, experts=4, width=3, hidden=64, dtype=torch.bfloat16):
    ids = torch.randint(experts, (tokens, width), dtype=torch.int32)
    return torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, width), ids


def with_tensors(projection, change):
    """`change` gives each of its tensors anew."""
    return Projection(*(change(each) if torch.is_tensor(each) else each for each in projection))


def decode(projection, expert):
    weight = projection.weight[expert]
    if projection.packed:
        codes = torch.stack([weight & 15, weight >> 4], -1).flatten(1).long()
        weight = E2M1[codes] if projection.packed == "fp4" else codes - 8
    weight = weight.double()
    if projection.scales is not None:
        scales, (n, k) = projection.scales[expert], projection.block
        scales = 2 ** (scales.double() - 127) if scales.dtype == torch.uint8 else scales.double()
        outputs, inputs = map(torch.arange, weight.shape)
        weight = weight * scales[outputs // n][:, inputs // k]
    return weight if projection.multiplier is None else weight * projection.multiplier[expert]


def activate(g, u, activation="silu", limit=None, up_limit=None, alpha=None):
    plain = {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": lambda v: functional.gelu(v, approximate="tanh"),
        "relu2": lambda v: v.relu().square(),
    }
    if activation in plain:
        return plain[activation](u) if g is None else plain[activation](g) * u
    if activation == "situ":
        u = up_limit * (u / up_limit).tanh() if up_limit else u
        return limit * (g / limit).tanh() * g.sigmoid() * u
    u, capped = u.clamp(-limit, limit), g.clamp(max=limit)
    if activation == "swiglu_oai":
        return capped * (alpha * capped).sigmoid() * (u + 1)
    if activation == "clamp_silu":
        return functional.silu(capped) * u
    return functional.silu(g).clamp(max=limit) * u


def plain_experts(
    hidden,
    weights,
    ids,
    *,
    gate_proj=None,
    up_proj,
    down_proj,
    expert_map=None,
    weights_on_input=False,
    **activation,
):
    def project(projection, expert, x):
        y = x @ decode(projection, expert).T
        return y if projection.bias is None else y + projection.bias[expert].double()

    if expert_map is not None:
        mapped = expert_map[ids.long().clamp(0, len(expert_map) - 1)]
        ids = torch.where((ids >= 0) & (ids < len(expert_map)), mapped, -1)
    output = torch.zeros(hidden.shape, dtype=torch.float64)
    for expert in range(len(up_proj.weight)):
        tokens, slots = torch.where(ids == expert)
        x, w = hidden[tokens].double(), weights[tokens, slots, None].double()
        x, w = (x * w, 1) if weights_on_input else (x, w)
        g = None if gate_proj is None else project(gate_proj, expert, x)
        active = activate(g, project(up_proj, expert, x), **activation)
        output.index_add_(0, tokens, w * project(down_proj, expert, active))
    return output


def assert_near(found, wanted):
    """By the relative error of the norm, since an absolute tolerance hides wrong scales."""
    assert found.shape == wanted.shape
    assert (found - wanted).norm() <= BOUNDS[found.dtype] * wanted.norm()


def check_experts(router, *batch, **arguments):
    found = router.experts(*batch, **arguments)
    assert found.dtype == batch[0].dtype
    assert_near(found, plain_experts(*batch, **arguments))
    return found
