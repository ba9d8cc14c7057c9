"""The router classes of transformers, and which way of projecting and answering each has.

How a class picks and weighs experts is not here: that comes from the host library's table of
families. Without `exact_gate` the projection stays torch's, in the class's own types, so that the
logits are the same bits.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from moe_router.transformers._calls import Gate, Kind
from moe_router.transformers._places import forward_class, is_library_class

# ---- Projections: (module, rows) to logits ----


def _plain(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight)


def _plain_widened(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight).float()


def _in_weight_type(module: Any, rows: Tensor) -> Tensor:
    return linear(rows.to(module.weight.dtype), module.weight)


def _in_f32(module: Any, rows: Tensor) -> Tensor:
    return linear(rows.float(), module.weight.float())


def _in_f32_despite_autocast(module: Any, rows: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return _in_f32(module, rows)


def _hunyuan(module: Any, rows: Tensor) -> Any:
    return module.wg(rows.float() if module.wg.weight.dtype == torch.float32 else rows)


# ---- Types of the weights: (weights, the hidden states' type, the logits' type) to weights ----


def _as_hidden(weights: Tensor, hidden: torch.dtype, _logits: torch.dtype) -> Tensor:
    return weights.to(hidden)


def _as_logits(weights: Tensor, _hidden: torch.dtype, logits: torch.dtype) -> Tensor:
    return weights.to(logits)


def _own_bias(module: Any) -> Any:
    return module.e_score_correction_bias


_BLOCK_SCALE = "routed_scaling_factor"
_DEEPSEEK = Kind(_in_f32, bias=_own_bias)

# Class names, without the "Router", "TopkRouter" or "TopKRouter" that most end in.
_TABLE: dict[str, Kind] = {
    "AXK1 AXK2 BailingHybrid DeepseekV3 DeepseekV32 Dots1 Dots3NoteText ExaoneMoe Glm4Moe "
    "Glm4MoeLite Glm4vMoeText Glm5NextText GlmMoeDsa HYV4 HYV4VL Inkling2 Inkling2Loop KimiLinear "
    "Kolibri1 Kolibri1_1 MiMoV2Flash NemotronH SolarOpen": _DEEPSEEK,
    "AriaText FlexOlmo Lfm2Moe Mellum Mistral4 Olmoe Qwen2Moe Qwen3Moe Qwen3Next "
    "Qwen3OmniMoeTalkerText Qwen3OmniMoeThinkerText Qwen3VLMoeText Qwen3_5Moe Qwen4ExpText "
    "Qwen4MoeText": Kind(_plain, _as_logits),
    "DeepseekOcr2Text DeepseekV2 Dots3NoteVision HYV3 MistralLarge4Text UnlimitedOcrText": Kind(
        _in_f32
    ),
    "GraniteMoe GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared": Kind(_plain_widened, _as_hidden),
    "Cohere2Moe Jamba": Kind(_plain, _as_hidden),
    "MiniMax Mixtral": Kind(_plain),
    "AfmoeTokenChoice": Kind(
        lambda module, rows: module.gate(rows).float(), gate=Gate("gate"), batched=True
    ),
    "Beam": replace(_DEEPSEEK, block_scale=_BLOCK_SCALE),
    "DbrxFFN": Kind(
        lambda module, rows: module.router(rows),
        call="dbrx",
        gate="its router is given logits, by a module that also adds noise",
        method="route_tokens_to_experts",
    ),
    "DeepseekV4": Kind(_plain, _as_logits, _own_bias),
    "DeepseekV4Hash": Kind(_plain, call="hashed", uses=("token_ids", "token_to_experts")),
    "DiffusionGemmaText Gemma4Text": Kind(
        lambda module, rows: module.proj(rows),
        call="gemma",
        gate=Gate("proj"),
        uses=("expert_scale",),
    ),
    "Ergo": Kind(
        lambda module, rows: module.linear(rows),
        lambda weights, hidden, _logits: weights.to(hidden).float(),
        _own_bias,
        gate=Gate("linear"),
    ),
    "Ernie4_5_Moe Ernie4_5_VLMoeMoe": Kind(
        _in_f32_despite_autocast,
        _as_hidden,
        lambda module: module.moe_statics.e_score_correction_bias[0],
    ),
    "Flint": Kind(_in_f32_despite_autocast),
    "GptOss": Kind(
        lambda module, rows: linear(rows, module.weight, module.bias),
        _as_logits,
        gate=Gate(has_bias=True),
    ),
    "HunYuanMoEV1Gate": Kind(_hunyuan, _as_logits, gate=Gate("wg")),
    "Inkling": Kind(_in_f32_despite_autocast, call="inkling"),
    "JetMoeTopKGating": Kind(
        lambda module, rows: module.layer(rows).float(), call="jetmoe", gate=Gate("layer")
    ),
    "Laguna": Kind(_plain_widened, _as_hidden, _own_bias, call="laguna", block_scale=_BLOCK_SCALE),
    "LaraMini": Kind(_in_f32, _as_hidden),
    "Llama4": Kind(_plain, _as_logits, call="llama4"),
    "LongcatFlash": Kind(
        lambda module, rows: _in_f32(module.classifier, rows),
        _as_logits,
        _own_bias,
        gate=Gate("classifier", dtype=torch.float32),
    ),
    "MiniCPM5Moe": Kind(_in_f32_despite_autocast, bias=_own_bias),
    "MiniMaxM2": Kind(_in_weight_type),
    "MiniMaxM3VL Step3p7": Kind(_in_weight_type, bias=_own_bias, block_scale=_BLOCK_SCALE),
    "MuseSpark": Kind(_in_f32, call="muse_spark"),
    "OpenAIPrivacyFilter": Kind(
        lambda module, rows: linear(rows.float(), module.weight.float(), module.bias.float()),
        gate=Gate(has_bias=True),
        block_scale="num_experts",  # which holds k there
    ),
    "Phimoe": Kind(_plain, _as_logits, call="phi"),
    "Zaya": Kind(
        lambda module, states: module.router_mlp(states).flatten(0, -2),
        call="zaya",
        gate="its gate is a network, and not one matrix",
        batched=True,
    ),
}
KINDS = {name: kind for names, kind in _TABLE.items() for name in names.split()}


def kind_name(module: nn.Module) -> str | None:
    """The table's name for the class whose forward the module runs, if it has one."""
    owner = forward_class(module)
    if not is_library_class(owner):
        return None
    name = (
        owner.__name__.removesuffix("TopKRouter").removesuffix("TopkRouter").removesuffix("Router")
    )
    return name if name in KINDS else None
