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

from moe_router.transformers import _calls
from moe_router.transformers._calls import Gate, Kind
from moe_router.transformers._stock import forward_class, is_library_class


def _plain(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight)


def _with_bias(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight, module.bias)


def _as_linear(module: Any, rows: Tensor) -> Tensor:
    return nn.Linear.forward(module, rows)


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


def _own_bias(module: Any) -> Any:
    return module.e_score_correction_bias


_BLOCK_SCALE = "routed_scaling_factor"
_DEEPSEEK = Kind(_in_f32, bias=_own_bias)

# Class names, without the "Router", "TopkRouter" or "TopKRouter" that most end in.
_TABLE: dict[str, Kind] = {
    "AXK1 BailingHybrid DeepseekV3 DeepseekV32 Dots1 Dots3NoteText ExaoneMoe Glm4Moe "
    "Glm4MoeLite Glm4vMoeText Glm5NextText GlmMoeDsa HYV4 HYV4VL KimiLinear "
    "Kolibri1 Kolibri1_1 MiMoV2Flash NemotronH SolarOpen": _DEEPSEEK,
    "AriaText FlexOlmo Lfm2Moe Mellum Mistral4 Olmoe Qwen2Moe Qwen3Moe Qwen3Next "
    "Qwen3OmniMoeTalkerText Qwen3OmniMoeThinkerText Qwen3VLMoeText Qwen3_5Moe Qwen4ExpText "
    "Qwen4MoeText": Kind(_plain, "as logits"),
    "DeepseekOcr2Text DeepseekV2 Dots3NoteVision HYV3 MistralLarge4Text UnlimitedOcrText": Kind(
        _in_f32
    ),
    "GraniteMoe GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared": Kind(_plain_widened, "as hidden"),
    "Cohere2Moe Jamba": Kind(_plain, "as hidden"),
    "MiniMax Mixtral": Kind(_plain),
    "AfmoeTokenChoice": Kind(
        lambda module, rows: module.gate(rows).float(),
        gate=Gate("gate", has_bias=True),
        batched=True,
    ),
    "AXK2": replace(_DEEPSEEK, call=_calls.axk2, uses=("forced_ids",)),
    "Beam": replace(_DEEPSEEK, block_scale=_BLOCK_SCALE),
    "DbrxFFN": Kind(
        lambda module, rows: module.router(rows),
        call=_calls.dbrx,
        gate="its router is given logits, by a module that also adds noise",
        method="route_tokens_to_experts",
    ),
    "DeepseekV4": Kind(_plain, "as logits", _own_bias, skips="score_fn"),
    "DeepseekV4Hash": Kind(
        _plain, call=_calls.hashed, uses=("token_ids", "token_to_experts"), skips="score_fn"
    ),
    "DiffusionGemmaText Gemma4Text": Kind(
        lambda module, rows: module.proj(rows),
        call=_calls.gemma,
        gate=Gate("proj", has_bias=True),
    ),
    "Ergo": Kind(
        lambda module, rows: module.linear(rows),
        "as hidden",
        _own_bias,
        _calls.ergo,
        gate=Gate("linear", has_bias=True),
    ),
    "Ernie4_5_Moe Ernie4_5_VLMoeMoe": Kind(
        _in_f32_despite_autocast,
        bias=lambda module: module.moe_statics.e_score_correction_bias[0],
        call=_calls.ernie,
        routing={"renormalize": False},
        skips="moe_statics",
    ),
    "Flint": Kind(_in_f32_despite_autocast),
    "GptOss": Kind(_with_bias, "as logits", gate=Gate(has_bias=True)),
    "HunYuanMoEV1Gate": Kind(_hunyuan, "as logits", gate=Gate("wg", has_bias=True)),
    "Inkling": Kind(_in_f32_despite_autocast, call=_calls.inkling),
    "Inkling2 Inkling2Loop": replace(_DEEPSEEK, skips="score_fn"),
    "JetMoeTopKGating": Kind(
        lambda module, rows: module.layer(rows).float(),
        "as hidden",
        call=_calls.jetmoe,
        gate=Gate("layer", has_bias=True),
    ),
    "Laguna": Kind(
        _plain_widened, "as hidden", _own_bias, call=_calls.laguna, block_scale=_BLOCK_SCALE
    ),
    "LaraMini": Kind(_in_f32, "as hidden"),
    "Llama4": Kind(_as_linear, "as logits", call=_calls.llama4, gate=Gate(has_bias=True)),
    "LongcatFlash": Kind(
        lambda module, rows: _in_f32(module.classifier, rows),
        "as logits",
        _own_bias,
        gate=Gate("classifier", dtype=torch.float32),
    ),
    "MiniCPM5Moe": Kind(_in_f32_despite_autocast, bias=_own_bias),
    "MiniMaxM2": Kind(_in_weight_type),
    "MiniMaxM3VL Step3p7": Kind(_in_weight_type, bias=_own_bias, block_scale=_BLOCK_SCALE),
    "MuseSpark": Kind(_in_f32, call=_calls.muse_spark, skips="scoring_function"),
    "OpenAIPrivacyFilter": Kind(
        lambda module, rows: linear(rows.float(), module.weight.float(), module.bias.float()),
        gate=Gate(has_bias=True),
        block_scale="num_experts",  # which holds k there
    ),
    "Phimoe": Kind(_as_linear, "as logits", call=_calls.phi, gate=Gate(has_bias=True)),
    "Zaya": Kind(
        lambda module, states: module.router_mlp(states).flatten(0, -2),
        call=_calls.zaya,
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
