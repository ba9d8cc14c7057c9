"""Puts our routers, our plan and our gate into SGLang.

The hooks bypass SGLang's HookRegistry, which only logs one that fails to apply.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from moe_router import Plan, _imports
from moe_router._engines import (
    align,
    formulas,
    frames,
    sglang_experts,
    sglang_gates,
    sglang_hash,
    sglang_layers,
    sglang_select,
)
from moe_router._engines import sglang_release as release
from moe_router._engines.experts import review
from moe_router._engines.hooking import features_off, hook, unknown_flags
from moe_router._engines.routers import BYPASSED, INLINE_TOP_K, Routers, Service
from moe_router._engines.sglang_layers import CallKind
from moe_router._router import Router

# Modules that route without select_experts.
OWN_ROUTING = {
    "Inkling2Gate": "its kernel also sums the gate's partial products",
    "InklingGate": "its kernel also scales and packs the weights, and at decode computes the gate",
    "MoESwiGLUFFN": INLINE_TOP_K,
    "MoESwiGLUFFNFP8": INLINE_TOP_K,
    "MuseSpark1xRouter": "its kernel also multiplies the logits, and packs the routes",
    "TransformersFusedMoE": "transformers' own module routes",
    "ZayaRouter": "it picks inside its gate, a small network",
}
_REMEDY = (
    "Name a kernel that calls the router: `--moe-runner-backend flashinfer_trtllm_routed`, "
    "`triton` or `marlin`. "
)
_PLAN_USES = ("plan", "num_empty_blocks")

_routers: Routers


def install(config: dict[str, Any]) -> None:
    global _routers
    _routers = Routers(config, logging.getLogger("moe_router.sglang"))
    hook(
        f"{release.MOE}.topk:select_experts",
        partial(sglang_select.select_experts, _routers),
        ("hidden_states", "router_logits", "topk_config"),
    )
    if release.LOADING not in features_off:
        target = "sglang.srt.model_loader.loader:_initialize_model"
        hook(target, _initialize_model, ("quant_config",), feature=release.LOADING)
    if release.LOADING in features_off:
        features_off["the exact gate, and running the experts"] = features_off[release.LOADING]
    hook(
        "sglang.srt.multimodal.dsv41.vl_routing:vision_topk",
        partial(sglang_select.vision_topk, _routers),
        ("moe", "logits", "input_ids", "num_token_non_padded", "expert_location_dispatch_info"),
        feature="DeepSeek-V4.1's image bias",
    )
    for method in ("_forward_torch", "_forward_xpu"):
        hook(
            f"{release.MOE}.hash_topk:HashTopK.{method}",
            partial(sglang_hash.method, _routers),
            ("router_logits", "input_ids"),
            feature=f"the hash layers' {method}",
        )
    hook(
        "sglang.kernels.ops.moe.dsv4:hash_topk",
        partial(sglang_hash.kernel, _routers),
        ("tid2eid", "num_fused_shared_experts", "routed_scaling_factor", "scoring_func"),
        feature="the hash layers' kernel",
    )
    hook(
        f"{release.MOE}.moe_runner.triton_utils.{align.NAME}:{align.NAME}",
        _align,
        ("topk_ids", "block_size", "num_experts"),
        feature=align.NAME,
    )
    sglang_experts.install(_routers)
    _imports.import_after("sglang.srt.ray.engine", f"{__package__}.sglang_ray")
    _routers.report_features_off(features_off)


def _initialize_model(
    original: Callable[..., Any],
    model_config: Any,
    load_config: Any,
    quant_config: Any = None,
    **more: Any,
) -> Any:
    build = partial(original, model_config, load_config, quant_config, **more)
    device = release.context.get_device().device
    if device == "cpu":
        frames.install("sglang.srt.model_executor.model_runner:ModelRunner.forward")
    model = sglang_experts.build_model(_routers, build, quant_config, device)
    # Not in TopK's constructor: it lacks the expert count, and models change its flags afterwards.
    parts = _take_model(model) | dict(review(_routers, sglang_experts.layers_of(model), device))
    _routers.report(type(model).__name__, parts.items())
    return model


def _take_model(model: Any) -> dict[str, Router | str]:
    device = release.context.get_device().device
    layers: dict[str, Router | str] = {}
    other_parts: dict[str, Router | str] = {}
    for name, module in model.named_modules():
        block_name = name.rpartition(".")[0]
        if release.HashTopK is not None and isinstance(module, release.HashTopK):
            layers[name] = _routers.decide(sglang_hash.read_layer(module, device))
            experts, narrow = module.num_experts, False
        elif isinstance(module, release.TopK):
            config, block = module.topk_config, model.get_submodule(block_name)
            experts = _count_experts(config, block)
            if experts is None:  # so its first call creates its routers
                continue
            fp4 = getattr(module, "is_fp4_experts", False)
            narrow = device == "cuda" and release.kernel_routes(config, fp4_experts=fp4)
            layers |= _take_layer(name, config, block, CallKind(device, experts), other_parts)
            if narrow and not isinstance(layers[name], str):
                layers[name] = BYPASSED
            if isinstance(sglang_layers.recognise(config), formulas.WithGate):
                continue
        else:
            if reason := _own_routing(module):
                layers[name] = reason
            continue
        if _routers.exact_gate:
            other_parts |= sglang_gates.take(
                _routers, model, block_name, experts, device, narrow=narrow
            )
    _routers.check_all_routed(layers, _REMEDY)
    if layers:
        _routers.decide(Service("plan", device, _PLAN_USES, aiter=release.AITER))
    return layers | other_parts


def _own_routing(module: Any) -> str | None:
    if type(module).__module__.endswith(".mixtral_quant") and hasattr(module, "top_k"):
        return INLINE_TOP_K  # its class has the name of the usual Mixtral's
    if release.uses_mega_gate(module):
        return "SGLANG_OPT_DEEPGEMM_MEGA_GATE gives some batches to a kernel that gates and routes"
    return OWN_ROUTING.get(type(module).__name__)


def _take_layer(
    name: str, config: Any, block: Any, plain: CallKind, other_parts: dict[str, Router | str]
) -> Iterator[tuple[str, Router | str]]:
    """Creates every router that the layer's calls will ask for, those after a bypass included."""
    if getattr(block, "use_block_routing", False):
        yield name, "it picks for a block of tokens at once, under a capacity"
        return
    settings = release.context.get_exec().moe
    placed = settings.ep_dispatch_algorithm in sglang_select.PLACEMENTS
    physical = plain.num_experts + settings.ep_num_redundant_experts if placed else 0
    for label, bias_by in _kinds_of_bias(block):
        kind = plain._replace(bias_by=bias_by, physical_experts=physical)
        layer, _ = sglang_layers.read_layer(_routers, config, kind)
        decided = _routers.decide(layer)
        yield name + label, decided
        if isinstance(decided, str) or not release.CAN_FINISH:
            continue
        # A draft model's layers are not placed.
        for each in {kind, kind._replace(physical_experts=0)}:
            whole = sglang_layers.finishing(layer, config, each)
            if whole is not None and isinstance(lacking := _routers.decide(whole), str):
                other_parts[release.FINISHING] = lacking


def _kinds_of_bias(block: Any) -> Iterator[tuple[str, str]]:
    yield "", ""
    if getattr(block, "multi_gate", False):
        yield " with a bias per token", "token"
    if getattr(getattr(block, "gate", None), "e_score_correction_bias_vl", None) is not None:
        yield " with images", "image"


def _count_experts(config: Any, block: Any) -> int | None:
    if config.correction_bias is not None:
        return int(config.correction_bias.shape[-1])
    for experts in block.modules():
        if isinstance(experts, release.FusedMoE):
            replicas = release.context.get_exec().moe.ep_num_redundant_experts
            return int(experts.num_global_routed_experts - replicas)
    return sglang_gates.count_rows(block)  # AFMoE and DBRX hold their experts in other ways


def _align(
    original: Callable[..., Any],
    topk_ids: torch.Tensor,
    block_size: int,
    num_experts: int,
    ignore_invalid_expert: bool = False,
    **options: Any,
) -> Any:
    """SGLang keeps the empty slots, in blocks of their own before expert 0's."""
    # Our plan always fills the tail that pad_expert_ids asks for.
    unknown = options.keys() - {"return_inactive_prefix_count", "pad_expert_ids"}
    planner = None
    if unknown:
        _routers.report_call_left(unknown_flags(sorted(unknown)))
    elif not (ignore_invalid_expert and any(options.values())):  # which SGLang refuses
        layer = Service("plan", topk_ids.device.type, _PLAN_USES, aiter=release.AITER)
        planner = align.find_planner(_routers, layer, block_size, num_experts)
    if planner is None:
        return original(topk_ids, block_size, num_experts, ignore_invalid_expert, **options)

    # SGLang's own lengths, from which its runners size their grids and buffers.
    slots = topk_ids.numel()
    rows = slots + min(slots, num_experts + 1) * (block_size - 1)
    rows += -rows % 4
    empty = partial(torch.empty, dtype=torch.int32, device=topk_ids.device)
    count_empty_blocks = options.get("return_inactive_prefix_count", False)
    counts = empty(2 if count_empty_blocks else 1)
    out = Plan(
        sorted_slots=empty(rows),
        block_experts=empty((rows + block_size - 1) // block_size),
        num_padded=counts[:1],
    )
    empty_slots = "drop" if ignore_invalid_expert else "first"
    planner.plan(
        *(align.as_slots(topk_ids), block_size, num_experts, None, empty_slots),
        out=out,
        num_empty_blocks=counts[1:] if count_empty_blocks else None,
    )
    return out.sorted_slots, out.block_experts, counts
