"""How each router class of transformers is called, projects its input and returns its answer.

How it picks and weighs experts is not here: that comes from the host library's table of families.
The projection stays torch's, in the class's own types, so that the logits are the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class StandIn(Protocol):
    """What a call is given in the place of the router's `self`."""

    module: Any

    @property
    def kind(self) -> Kind: ...

    def pick(self, logits: Tensor, **tensors: Any) -> tuple[Tensor, Tensor]: ...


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


# ---- Types of the weights: (weights, hidden states, logits) to weights ----


def _as_f32(weights: Tensor, _hidden: Tensor, _logits: Tensor) -> Tensor:
    return weights


def _as_hidden(weights: Tensor, hidden: Tensor, _logits: Tensor) -> Tensor:
    return weights.to(hidden.dtype)


def _as_logits(weights: Tensor, _hidden: Tensor, logits: Tensor) -> Tensor:
    return weights.to(logits.dtype)


# ---- Calls: what stands in for the class's method, with its parameter names ----


def _logits(site: StandIn, hidden_states: Tensor) -> Tensor:
    return site.kind.project(site.module, hidden_states.reshape(-1, hidden_states.shape[-1]))


def _usual(
    site: StandIn,
    hidden_states: Tensor,
    e_score_correction_bias: Tensor | None = None,
    expert_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    bias = expert_bias if e_score_correction_bias is None else e_score_correction_bias
    if site.kind.bias is not None:
        bias = site.kind.bias(site.module)
    logits = _logits(site, hidden_states)
    weights, ids = site.pick(logits, correction_bias=bias)
    return logits, site.kind.cast(weights, hidden_states, logits), ids


def _hashed(site: StandIn, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, ...]:
    logits = _logits(site, hidden_states)
    weights, ids = site.pick(
        logits, token_ids=input_ids.reshape(-1), token_to_experts=site.module.tid2eid
    )
    return logits, weights.to(logits.dtype), ids


def _dbrx(site: StandIn, router_logits: Tensor) -> tuple[Tensor, ...]:
    weights, ids = site.pick(router_logits)
    return weights.to(router_logits.dtype), ids


def _gemma(site: StandIn, hidden_states: Tensor) -> tuple[Tensor, ...]:
    module = site.module
    logits = module.proj(module.norm(hidden_states) * module.scale * module.scalar_root_size)
    weights, ids = site.pick(logits, expert_scale=module.per_expert_scale)
    return logits.softmax(-1, dtype=torch.float32), weights, ids


def _jetmoe(site: StandIn, hidden_states: Tensor) -> tuple[Any, ...]:
    """Its caller wants the slots sorted by expert, and how many each expert has."""
    logits = site.module.layer(hidden_states).float()
    weights, ids = site.pick(logits)
    order = ids.flatten().argsort()
    sizes = torch.bincount(ids.flatten(), minlength=logits.shape[1]).tolist()
    return (
        order,
        order // ids.shape[1],
        weights.type_as(hidden_states).flatten()[order],
        sizes,
        logits,
    )


def _laguna(site: StandIn, hidden_states: Tensor) -> tuple[Tensor, ...]:
    logits, weights, ids = _usual(site, hidden_states)
    cap = site.module.router_logit_softcapping
    return torch.tanh(logits / cap) * cap if cap > 0 else logits, weights, ids


def _llama4(site: StandIn, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """Its caller wants a weight for every expert."""
    logits, weights, ids = _usual(site, hidden_states)
    return torch.zeros_like(logits).scatter(1, ids, weights), logits


def _zaya(
    site: StandIn, hidden_states: Tensor, router_states: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Its gate is a network with a state that passes up the layers, and its last expert skips."""
    module = site.module
    states = module.down_proj(hidden_states)
    if module.use_eda and router_states is not None:
        states = states + router_states * module.router_states_scale
    logits = module.router_mlp(states).flatten(0, -2)
    weights, ids = site.pick(logits, correction_bias=module.balancing_biases)
    computes = ids != module.num_experts
    return logits, (weights * computes).to(logits.dtype), ids * computes, states


@dataclass(frozen=True)
class Kind:
    project: Callable[[Any, Tensor], Tensor] = _plain
    cast: Callable[[Tensor, Tensor, Tensor], Tensor] = _as_f32
    bias: Callable[[Any], Tensor] | None = None  # None: the caller passes it, if there is one
    call: Callable[..., tuple[Any, ...]] = _usual
    method: str = "forward"
    # The attribute by which the enclosing block multiplies, which the router must then leave out.
    block_scale: str | None = None
    batched: bool = False  # its input is B, S, H and not T, H


def _own_bias(module: Any) -> Any:
    return module.e_score_correction_bias


_BLOCK_SCALE = "routed_scaling_factor"
_DEEPSEEK = Kind(_in_f32, bias=_own_bias)

# Class names, without the "Router", "TopkRouter" or "TopKRouter" that most end in.
_TABLE: dict[str, Kind] = {
    "AXK1 AXK2 BailingHybrid DeepseekV3 DeepseekV32 Dots1 Dots3NoteText ExaoneMoe Glm4Moe "
    "Glm4MoeLite Glm4vMoeText Glm5NextText GlmMoeDsa HYV4 HYV4VL Inkling2 Inkling2Loop KimiLinear "
    "MiMoV2Flash NemotronH SolarOpen": _DEEPSEEK,
    "AriaText FlexOlmo Lfm2Moe Mellum Mistral4 Olmoe Qwen2Moe Qwen3Moe Qwen3Next "
    "Qwen3OmniMoeTalkerText Qwen3OmniMoeThinkerText Qwen3VLMoeText Qwen3_5Moe Qwen4ExpText "
    "Qwen4MoeText": Kind(cast=_as_logits),
    "DeepseekOcr2Text DeepseekV2 Dots3NoteVision HYV3 MistralLarge4Text UnlimitedOcrText": Kind(
        _in_f32
    ),
    "GraniteMoe GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared": Kind(_plain_widened, _as_hidden),
    "Cohere2Moe Jamba": Kind(cast=_as_hidden),
    "MiniMax Mixtral": Kind(),
    "AfmoeTokenChoice": Kind(lambda module, rows: module.gate(rows).float(), batched=True),
    "Beam": replace(_DEEPSEEK, block_scale=_BLOCK_SCALE),
    "DbrxFFN": Kind(call=_dbrx, method="route_tokens_to_experts"),
    "DeepseekV4": Kind(cast=_as_logits, bias=_own_bias),
    "DeepseekV4Hash": Kind(call=_hashed),
    "DiffusionGemmaText Gemma4Text": Kind(call=_gemma),
    "Ergo": Kind(
        lambda module, rows: module.linear(rows),
        lambda weights, hidden, _logits: weights.to(hidden.dtype).float(),
        _own_bias,
    ),
    "Ernie4_5_Moe Ernie4_5_VLMoeMoe": Kind(
        _in_f32_despite_autocast,
        _as_hidden,
        lambda module: module.moe_statics.e_score_correction_bias[0],
    ),
    "Flint": Kind(_in_f32_despite_autocast),
    "GptOss": Kind(lambda module, rows: linear(rows, module.weight, module.bias), _as_logits),
    "HunYuanMoEV1Gate": Kind(_hunyuan, _as_logits),
    "JetMoeTopKGating": Kind(call=_jetmoe),
    "Laguna": Kind(_plain_widened, _as_hidden, _own_bias, _laguna, block_scale=_BLOCK_SCALE),
    "LaraMini": Kind(_in_f32, _as_hidden),
    "Llama4": Kind(cast=_as_logits, call=_llama4),
    "LongcatFlash": Kind(
        lambda module, rows: _in_f32(module.classifier, rows), _as_logits, _own_bias
    ),
    "MiniCPM5Moe": Kind(_in_f32_despite_autocast, bias=_own_bias),
    "MiniMaxM2": Kind(_in_weight_type),
    "MiniMaxM3VL Step3p7": Kind(_in_weight_type, bias=_own_bias, block_scale=_BLOCK_SCALE),
    "MuseSpark": Kind(
        lambda module, rows: _in_f32(module, rows) * module.output_multiplier, bias=_own_bias
    ),
    "OpenAIPrivacyFilter": Kind(
        lambda module, rows: linear(rows.float(), module.weight.float(), module.bias.float()),
        block_scale="num_experts",  # which holds k there
    ),
    "Zaya": Kind(call=_zaya, batched=True),
}
KINDS = {name: kind for names, kind in _TABLE.items() for name in names.split()}


def kind_name(module: nn.Module) -> str | None:
    """The table's name for the class whose forward the module runs, if it has one."""
    owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
    # Code that ships with a model often reuses these names for classes that work differently.
    if not owner.__module__.startswith("transformers.models."):
        return None
    name = (
        owner.__name__.removesuffix("TopKRouter").removesuffix("TopkRouter").removesuffix("Router")
    )
    return name if name in KINDS else None
