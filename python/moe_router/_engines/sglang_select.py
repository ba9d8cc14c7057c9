"""Takes SGLang's select_experts, and DeepSeek-V4.1's version of it for images.

Where it can, our one launch also pads, places, packs and lays out shared slots. Elsewhere
select_experts is handed our router as a custom routing function, and does those steps itself.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moe_router._engines import sglang_release as release
from moe_router._engines import tables
from moe_router._engines.formulas import beside
from moe_router._engines.routers import Routers
from moe_router._engines.sglang_layers import CallKind, Site, count_experts, find_site

PLACEMENTS = ("static", "dynamic")  # that our launch can do
_OPTIONS = ("layer_id", "num_token_non_padded", "expert_location_dispatch_info")
_ROW_OFFSETS = 2**16  # as many as SGLang draws from


class _Call(NamedTuple):
    hidden_states: torch.Tensor
    logits: torch.Tensor
    config: Any
    inputs: dict[str, Any]  # ours
    options: dict[str, Any]  # SGLang's


def select_experts(
    routers: Routers,
    original: Callable[..., Any],
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    topk_config: Any,
    **options: Any,
) -> Any:
    config, bias = topk_config, options.get("dynamic_expert_bias")
    others = {name: value for name, value in options.items() if name != "dynamic_expert_bias"}
    if bias is None:
        site = _site(routers, config, router_logits, "", others)
    else:  # SGLang refuses all but sigmoid here
        sigmoid = config.scoring_func == "sigmoid"
        site = _site(routers, config, router_logits, "token", others) if sigmoid else None
    if site is None:
        return original(hidden_states, router_logits, config, **options)
    inputs = {}
    if bias is not None:
        rows = torch.arange(len(bias), device=bias.device)
        inputs = {"correction_bias": bias, "bias_index": rows}
    elif site.formula is None and (usual := config.correction_bias) is not None:
        usual = usual if usual.dim() == 1 else usual.flatten()  # ERNIE's is one row
        inputs = {"correction_bias": beside(router_logits, usual)}
    return _select(site, original, _Call(hidden_states, router_logits, config, inputs, others))


def vision_topk(
    routers: Routers,
    original: Callable[..., Any],
    moe: Any,
    logits: torch.Tensor,
    input_ids: torch.Tensor | None,
    num_token_non_padded: torch.Tensor | None = None,
    expert_location_dispatch_info: Any = None,
) -> Any:
    valid, placement = num_token_non_padded, expert_location_dispatch_info
    usual_valid, usual_placement = release.routing_inputs(moe.topk)
    options = {
        "layer_id": moe.layer_id,
        "num_token_non_padded": usual_valid if valid is None else valid,
        "expert_location_dispatch_info": usual_placement if placement is None else placement,
    }
    config, site = moe.topk.topk_config, None
    if release.PATHS_AGREE or (placement is None and (valid is None or release.CAN_FINISH)):
        site = _site(routers, config, logits, "image", options)
    else:
        routers.report_call_left("this release pads and places image batches by other rules")
    if site is None:
        return original(moe, logits, input_ids, valid, placement)
    inputs = {"correction_bias": moe.gate.e_score_correction_bias}
    if input_ids is not None:
        biases = moe.gate.e_score_correction_bias, moe.gate.e_score_correction_bias_vl
        inputs = tables.image_inputs(input_ids, *biases, moe.config.image_token_id, 1)
    return _select(site, _SELECT_EXPERTS, _Call(logits, logits, config, inputs, options))


_SELECT_EXPERTS = inspect.unwrap(release.topk.select_experts)


def _site(
    routers: Routers, config: Any, logits: torch.Tensor, bias_by: str, options: dict[str, Any]
) -> Site | None:
    placement = options.get("expert_location_dispatch_info")
    if placement is not None and placement.ep_dispatch_algorithm == "fake":
        routers.report_call_left("fake dispatch replaces the logits and the bias")
        return None
    if release.call_quantizes_too():
        routers.report_call_left("SGLang's kernel also quantizes the experts' input")
        return None
    if bias_by != "token" and release.call_masks_dp_padding_too(config):
        routers.report_call_left("SGLang's kernel also masks the data-parallel ranks' padding")
        return None
    can_finish = (
        release.CAN_FINISH
        and (placement is None or placement.ep_dispatch_algorithm in PLACEMENTS)
        and all(name in _OPTIONS or value is None for name, value in options.items())
        and not release.call_needs_own_steps()
    )
    physical = 0 if placement is None else placement.num_physical_experts
    experts = count_experts(config, logits)
    kind = CallKind(logits.device.type, experts, bias_by, physical, can_finish)
    return find_site(routers, config, kind)


def _select(site: Site, sglangs: Callable[..., Any], call: _Call) -> Any:
    if site.layer.finish is not None:
        return _pick_and_finish(site, call)
    hidden_states, logits, config, inputs, options = call
    redirected = copy.copy(config)
    redirected.use_grouped_topk = False
    redirected.custom_routing_function = functools.partial(_pick, site, inputs)
    if config.apply_routed_scaling_factor_on_output:
        # The factor is in our weights, so SGLang must see a layer that has none.
        redirected.apply_routed_scaling_factor_on_output = False
        redirected.routed_scaling_factor = None
    return sglangs(hidden_states, logits, redirected, **options)


def _pick(
    site: Site, inputs: dict[str, Any], hidden_states: Any, gating_output: Any, **_: Any
) -> Any:
    """After the first two, its parameters are those of a custom routing function."""
    if site.formula is None:
        return site.router.route(gating_output, **inputs)
    return site.formula.route(site.router, hidden_states, gating_output, **inputs)


def _pick_and_finish(site: Site, call: _Call) -> Any:
    hidden_states, logits, config, inputs, options = call
    layer = site.layer
    packed = layer.finish is not None and layer.finish.packed
    if (valid := options.get("num_token_non_padded")) is not None:
        inputs["num_valid_tokens"] = valid.reshape(1)
    if (placement := options.get("expert_location_dispatch_info")) is not None:
        inputs |= _placement_inputs(placement, layer.num_experts, logits.device)
    if layer.per_rank_slots:
        ranks = release.parallel()
        sizes = layer.num_experts, layer.per_rank_slots, ranks.moe_ep_size, ranks.moe_ep_rank
        inputs["expert_map"] = tables.table(logits.device, tables.rank_major_ids, *sizes)
    moved = placement is not None or layer.per_rank_slots > 0
    inputs["emit"] = "packed" if packed else "logical_ids" if moved else ""
    weights, ids, *emitted = _pick(site, inputs, hidden_states, logits)

    logical = emitted[0] if moved else ids
    release.capture(config, options.get("layer_id"), logical)
    # The recorder counts the routed experts, as placed.
    placed = (
        logical if layer.per_rank_slots else ids[:, : layer.top_k] if layer.shared_slots else ids
    )
    release.recorder().on_select_experts(topk_ids=placed)
    if packed:
        return release.PackedOutput(weights, ids, logits, *emitted)
    return release.Output(weights, ids, logits)


def _placement_inputs(placement: Any, num_experts: int, device: torch.device) -> dict[str, Any]:
    if placement.ep_dispatch_algorithm == "static":
        return {
            "logical_to_physical": placement.partial_logical_to_rank_dispatch_physical_map[:, None],
            "replica_count": tables.table(device, tables.ones, num_experts),
        }
    inputs = {
        "logical_to_physical": placement.partial_logical_to_all_physical_map,
        "replica_count": placement.partial_logical_to_all_physical_map_num_valid,
    }
    # SGLang draws each replica at random, unless all ranks route the same rows and must agree.
    if not placement.rank_invariant:
        inputs["replica_offset"] = torch.randint(_ROW_OFFSETS, (1,), device=device)
    return inputs
