"""Writes a tiny model in each published format, and beside it the same weights decoded."""

import json
import re
import shutil
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
EXPERTS = re.compile(r"\.experts\.|\.(input|output)_linear\.|\.moe\.\w+_proj\.")
DENSE = re.compile(r"\.(o_proj|wo_b)\.weight|shared_experts?\..*(proj|w\d)\.weight")


@dataclass
class Format:
    config: dict
    element: str
    block: tuple  # 0 is the whole axis
    scale_type: torch.dtype
    scale_name: str
    weight_name: str = ""
    extras: dict = field(default_factory=dict)
    dense: "Format | None" = None


def compressed(kind, bits, **weights):
    scheme = {"type": kind, "num_bits": bits, "symmetric": True, **weights}
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def fp8(**keys):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", **keys}


# A block of 48 leaves partial blocks in every matrix, and the same grid as 32 would.
BLOCK = {"weight_block_size": [48, 48]}
INPUT_SCALE = {".input_scale": torch.tensor(3.0)}
FORMATS = {
    "block FP8": Format(fp8(**BLOCK), "fp8", (48, 48), torch.float32, "_scale_inv"),
    "block FP8, E8M0": Format(fp8(**BLOCK, scale_fmt="ue8m0"), "fp8", (48, 48), E8M0, ".scale"),
    "block FP8, CT": Format(
        compressed("float", 8, block_structure=[48, 48]), "fp8", (48, 48), torch.bfloat16, "_scale"
    ),
    "MXFP8": Format({"quant_method": "mxfp8"}, "fp8", (1, 32), torch.uint8, "_scale_inv"),
    "channel FP8, CT": Format(compressed("float", 8), "fp8", (1, 0), torch.bfloat16, "_scale"),
    "tensor FP8": Format(fp8(), "fp8", (0, 0), torch.float32, "_scale", extras=INPUT_SCALE),
    "MXFP4, CT": Format(
        compressed("float", 4, group_size=32), "fp4", (1, 32), torch.uint8, "_scale", "_packed"
    ),
    "NVFP4": Format(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        *("fp4", (1, 16), E4M3, "_scale"),
        extras={"_scale_2": None, **INPUT_SCALE},
    ),
    "NVFP4, CT": Format(
        compressed("float", 4, group_size=16),
        *("fp4", (1, 16), E4M3, "_scale", "_packed"),
        extras={"_global_scale": None, ".input_global_scale": torch.ones(1)},
    ),
    "int4, CT": Format(
        compressed("int", 4, group_size=32),
        *("int4", (1, 32), torch.bfloat16, "_scale", "_packed"),
        extras={"_shape": torch.tensor([0, 0])},
    ),
    "gpt-oss": Format({"quant_method": "mxfp4"}, "fp4", (1, 32), torch.uint8, "_scales", "_blocks"),
    "Llama 4 FP8": Format({"quant_algo": "FP8"}, "fp8", (0, 0), torch.float32, "_weight_scale"),
}
FORMATS["DeepSeek-V4"] = Format(
    fp8(**BLOCK, expert_dtype="fp4"),
    "i8",
    (1, 32),
    E8M0,
    ".scale",
    dense=FORMATS["block FP8, E8M0"],
)


def draw(form, shape):
    """The stored tensors by the endings of their names, and the matrices that they stand for."""
    *stack, rows, columns = shape
    n, k = form.block[0] or rows, form.block[1] or columns
    if form.element == "fp8":
        stored = torch.randn(shape).mul(4).to(E4M3)
        values = stored.float()
    else:
        codes = torch.randint(16, shape)
        values = codes - 8.0 if form.element == "int4" else E2M1[codes]
        stored = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored = stored.view({"int4": torch.int32, "i8": torch.int8}.get(form.element, torch.uint8))
    exponents = torch.randint(-7, -4, (*stack, -(-rows // n), -(-columns // k)))
    if form.scale_type in (torch.uint8, E8M0):
        scales, factors = (exponents + 127).to(torch.uint8).view(form.scale_type), 2.0**exponents
    else:
        scales = (2.0**exponents * (1 + torch.rand(exponents.shape))).to(form.scale_type)
        factors = scales.float()
    values = values * factors[..., torch.arange(rows) // n, :][..., torch.arange(columns) // k]
    extras, overall = dict(form.extras), 0.5 + torch.rand(())
    if "_scale_2" in extras:
        extras["_scale_2"], values = overall, values * overall
    if "_global_scale" in extras:
        extras["_global_scale"], values = overall[None], values / overall
    if form.weight_name == "_blocks":
        stored = stored.unflatten(-1, (-1, 16))
    scales = scales.reshape(stack) if form.block == (0, 0) else scales
    return {form.weight_name: stored, form.scale_name: scales, **extras}, values


def write(model, form, folder, is_transposed=False):
    """Returns the two folders. `is_transposed` says that the family's stacks are [L, K, N]."""
    decoded, quantized = folder / "decoded", folder / "quantized"
    model.save_pretrained(decoded)
    shutil.copytree(decoded, quantized)
    plain, packed = load_file(decoded / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, tensor in list(plain.items()):
        is_expert = EXPERTS.search(name) and not name.endswith("bias") and "norm" not in name
        is_dense = DENSE.search(name) and form.weight_name != "_blocks"
        if not (is_expert or is_dense):
            packed[name] = tensor
            continue
        flips = is_transposed and tensor.ndim == 3
        parts, values = draw(
            form if is_expert else form.dense or form, (tensor.mT if flips else tensor).shape
        )
        plain[name] = (values.mT if flips else values).contiguous()
        for end, part in parts.items():
            part = part.mT if flips and part.ndim == 3 and form.weight_name != "_blocks" else part
            key = name.removesuffix(".weight") + end if end.startswith(".") else name + end
            packed[key] = part.contiguous().clone()
    save_file(packed, quantized / "model.safetensors")
    save_file({name: each.clone() for name, each in plain.items()}, decoded / "model.safetensors")
    edit_config(quantized, quantization_config=form.config)
    return decoded, quantized


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def edit_weights(folder, change):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
