"""Tiny models with random weights in the published formats, beside the same weights decoded."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn
SIZES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.05,
    "dtype": "bfloat16",
}


def minimax_m2():
    """Two ranks cut its second block of 128 in half."""
    routing = {"scoring_func": "sigmoid", "use_routing_bias": True, "num_local_experts": 8}
    attention = {"rotary_dim": 64, "use_qk_norm": True}
    return transformers.MiniMaxM2Config(intermediate_size=384, **attention, **routing, **SIZES)


def glm4_moe():
    """It has a shared expert and a scaling factor, as Kimi has. Two ranks cut a group of 32."""
    experts = {"n_routed_experts": 8, "moe_intermediate_size": 160, "first_k_dense_replace": 0}
    return transformers.Glm4MoeConfig(routed_scaling_factor=2.5, **experts, **SIZES)


def gpt_oss():
    experts = {"intermediate_size": 160, "num_local_experts": 8}
    return transformers.GptOssConfig(sliding_window=16, **experts, **SIZES)


def _scales(weight, n, k):
    """Random scales for blocks of n by k, of which the weight's spread is 1 to 4 times."""
    shape = -(-weight.shape[0] // n), -(-weight.shape[1] // k)
    return weight.std() / 2 ** (2 * torch.rand(shape))


def _spread(scales, weight, n, k):
    rows, columns = torch.arange(weight.shape[0]) // n, torch.arange(weight.shape[1]) // k
    return scales.float()[rows][:, columns]


def _pack(codes):
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)


def _e8m0(scales):
    exponents = scales.log2().round()
    return (exponents + 127).to(torch.uint8), 2**exponents


def _fp8(weight, suffix, n, k, e8m0=False):
    stored = scales = _scales(weight, n, k) / 16
    if e8m0:
        stored, scales = _e8m0(scales)
    elements = (weight / _spread(scales, weight, n, k)).to(FP8)
    return {"weight": elements, suffix: stored}, elements.float() * _spread(scales, weight, n, k)


def _fp4(weight, scales):
    spread = _spread(scales, weight, 1, weight.shape[1] // scales.shape[1])
    codes = ((weight / spread)[..., None] - E2M1).abs().argmin(-1)
    return _pack(codes), E2M1[codes] * spread


def tensor_fp8(weight):
    tensors, decoded = _fp8(weight, "weight_scale", *weight.shape)
    scale = tensors["weight_scale"].reshape(())
    return tensors | {"weight_scale": scale, "input_scale": torch.tensor(1.0)}, decoded


def mxfp4(weight):
    stored, scales = _e8m0(_scales(weight, 1, 32))
    elements, decoded = _fp4(weight, scales)
    return {"weight_packed": elements, "weight_scale": stored}, decoded


def nvfp4(weight):
    multiplier = weight.std() / 100 * (1 + torch.rand(()))
    scales = (_scales(weight, 1, 16) / multiplier).to(FP8)
    elements, decoded = _fp4(weight, scales.float() * multiplier)
    tensors = {"weight": elements, "weight_scale": scales, "weight_scale_2": multiplier}
    return tensors | {"input_scale": torch.tensor(1.0)}, decoded


def divided_nvfp4(weight):
    tensors, decoded = nvfp4(weight)
    return {
        "weight_packed": tensors["weight"],
        "weight_scale": tensors["weight_scale"],
        "weight_global_scale": 1 / tensors["weight_scale_2"][None],
        "input_global_scale": torch.ones(1),
    }, decoded


def int4(weight):
    scales = _scales(weight, 1, 32).bfloat16()
    spread = _spread(scales, weight, 1, 32)
    values = (weight / spread).round().clamp(-8, 7)
    packed = _pack(values.long() + 8).view(torch.int32)
    tensors = {"weight_packed": packed, "weight_scale": scales}
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, values * spread


def _compressed(form, ignore=(), inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"input_activations": inputs}},
        "ignore": ["lm_head", r"re:.*\.gate$", *ignore],
    }


_DYNAMIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_DENSE = ["re:.*self_attn.*", "re:.*shared_experts.*"]
EVERY_LINEAR, EXPERTS_ONLY = r"(_proj|\.w\d)\.weight$", r"\.experts\..*\.weight$"

# For each format, its quantization_config, the weights that it covers, and its encoder.
FORMATS = {
    "bf16": (None, "^$", None),
    "block-fp8": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        EVERY_LINEAR,
        lambda weight: _fp8(weight, "weight_scale_inv", 128, 128),
    ),
    "tensor-fp8": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        EVERY_LINEAR,
        tensor_fp8,
    ),
    "channel-fp8": (
        _compressed(
            "float-quantized", inputs=_DYNAMIC_FP8, num_bits=8, type="float", strategy="channel"
        ),
        EVERY_LINEAR,
        lambda weight: _fp8(weight, "weight_scale", 1, weight.shape[1]),
    ),
    "mxfp8": (
        _compressed("mxfp8-quantized", num_bits=8, type="float", strategy="group", group_size=32),
        EVERY_LINEAR,
        lambda weight: _fp8(weight, "weight_scale", 1, 32, e8m0=True),
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, r"\.experts\.(gate_up|down)_proj$", mxfp4),
    "nvfp4": (
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "ignore": ["lm_head"],
        },
        EVERY_LINEAR,
        nvfp4,
    ),
    "divided-nvfp4": (
        _compressed("nvfp4-pack-quantized", inputs=_NVFP4 | {"dynamic": "local"}, **_NVFP4),
        EVERY_LINEAR,
        divided_nvfp4,
    ),
    "int4": (
        _compressed(
            "pack-quantized", _DENSE, num_bits=4, type="int", strategy="group", group_size=32
        ),
        EXPERTS_ONLY,
        int4,
    ),
}


def _encode(name, weight, encoder):
    if weight.dim() == 2:
        tensors, decoded = encoder(weight)
        return {name.removesuffix("weight") + key: each for key, each in tensors.items()}, decoded
    stacks, decoded = zip(*(encoder(matrix.T) for matrix in weight), strict=True)  # gpt-oss
    blocks, scales = (torch.stack([each[key] for each in stacks]) for key in stacks[0])
    tensors = {f"{name}_blocks": blocks.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
    return tensors, torch.stack(decoded).mT


CASES = [
    "minimax_m2 block-fp8",
    "gpt_oss bf16",
    "gpt_oss mxfp4",
    *(f"glm4_moe {form}" for form in FORMATS if form != "mxfp4"),
]


class Checkpoint(NamedTuple):
    folder: Path
    decoded: torch.nn.Module  # in transformers, in f32


def make(case, folder):
    family, form = case.split()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(globals()[family]())
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(0, 0.1)
        elif name.endswith("sinks"):
            tensor.normal_(2, 1)
        elif ".experts." in name:  # so that they decide the logits, and gpt-oss's clamp bites
            tensor.mul_(3)
    model.save_pretrained(folder / "decoded")
    quantization, covered, encoder = FORMATS[form]
    weights, stored = load_file(folder / "decoded/model.safetensors"), {}
    for name, weight in weights.items():
        if re.search(covered, name):
            tensors, decoded = _encode(name, weight.float(), encoder)
            stored |= tensors
            weights[name] = decoded.bfloat16().contiguous()
        else:
            stored[name] = weight
    (folder / "stored").mkdir()
    save_file(
        {name: each.contiguous() for name, each in stored.items()},
        folder / "stored/model.safetensors",
    )
    save_file(
        {name: each.clone() for name, each in weights.items()}, folder / "decoded.safetensors"
    )
    (folder / "decoded.safetensors").replace(folder / "decoded/model.safetensors")
    settings = json.loads((folder / "decoded/config.json").read_text())
    settings |= {"quantization_config": quantization} if quantization else {}
    (folder / "stored/config.json").write_text(json.dumps(settings))
    words = tokenizers.models.WordLevel({f"w{at}": at for at in range(SIZES["vocab_size"])}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder / "stored")
    decoded = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "decoded", dtype=torch.float32, experts_implementation="eager"
    )
    return Checkpoint(folder / "stored", decoded)


def rewrite(checkpoint, change):
    """Stores change(name, tensor) for each tensor, or drops it for None."""
    path = checkpoint.folder / "model.safetensors"
    changed = {name: change(name, tensor.clone()) for name, tensor in load_file(path).items()}
    save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, path)


# Checkpoints that are not what their config says, and the cause that the refusal names.
DAMAGE = [
    (lambda name, t: None if re.search(r"experts.*scale", name) else t, "gave no w13_weight_scale"),
    (lambda name, t: t.bfloat16() if ".w2.weight" in name else t, "is torch.bfloat16, wanted"),
    (lambda name, t: None if "o_proj.weight_scale" in name else t, "only the elements of .*o_proj"),
]


def hidden_states():
    generator = torch.Generator().manual_seed(4)
    return torch.randn(40, SIZES["hidden_size"], generator=generator).bfloat16()


def moe_block(model, layer=1):
    block = model.model.layers[layer]
    return block.block_sparse_moe if hasattr(block, "block_sparse_moe") else block.mlp


def assert_same_block(ours, checkpoint, hidden):
    """A token whose logits round to a tie may take another expert."""
    wanted = moe_block(checkpoint.decoded)(hidden.float()[None])
    wanted = (wanted[0] if isinstance(wanted, tuple) else wanted).reshape(hidden.shape)
    errors = (ours - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.quantile(0.9) < 0.015, errors


def assert_same_logprobs(checkpoint, tokens, logprobs):
    """`logprobs` are those of each token but the first, computed in bf16."""
    tokens = torch.tensor(tokens)
    every = checkpoint.decoded(tokens[None]).logits[0, :-1].log_softmax(-1)
    errors = (every.gather(1, tokens[1:, None])[:, 0] - torch.tensor(logprobs)).abs()
    assert errors.median() < 0.02 and errors[-8:].median() < 0.04, errors
