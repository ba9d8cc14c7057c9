"""What `experts_implementation="moe_router"` changes in making and loading a model.

transformers chooses a quantizer by the checkpoint alone, and its own need packages or kernels that
a CPU lacks. So three of its functions are wrapped, and do as before for a model that does not name
us. The rest of the loader sees an unquantized checkpoint, without the experts that stay packed.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe_router import Projection, UnsupportedError
from moe_router._projection import run_experts
from moe_router._torch import private
from moe_router.transformers import _formats
from moe_router.transformers._activations import activation_of
from moe_router.transformers._blocks import TakenBlock, is_block
from moe_router.transformers._experts import NAME, default_router
from moe_router.transformers._inference import function_of
from moe_router.transformers._packed import PackedExperts, packed_llama4
from moe_router.transformers._shadow import is_shadowed, shadows_of
from moe_router.transformers._stacking import Layer, halves, sort_into_layers

_logger = logging.getLogger("moe_router.transformers")


class PackedQuantizer(HfQuantizer):
    """Tells transformers what a model with packed experts can do. It loads nothing."""

    is_trainable = is_compileable = True

    def is_serializable(self, *_safely: object) -> bool:
        _logger.warning("packed experts can't be saved: copy the checkpoint that they came from")
        return False


def _wraps(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts the function in that place, with what was there as its first argument."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))

    return install


@_wraps(PreTrainedModel, "post_init")
def _post_init(post_init: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    post_init(model, *args, **kwargs)
    take_blocks(model)


def take_blocks(model: Any) -> None:
    """Does for the classes without experts implementations what naming ours does for the rest."""
    if _names_us(model.config):
        for module in filter(is_block, model.modules()):
            block = TakenBlock(module, default_router("cpu"))
            if not is_shadowed(module, TakenBlock) and block.objection() is None:
                block.install()


@_wraps(modeling_utils, "get_hf_quantizer")
def _choose_quantizer(
    choose: Any, config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any
) -> Any:
    if _names_us(config) and _is_cpu(device_map) and (settings := _settings(config)):
        reason = _formats.why_left(settings)
        if asked is not None:
            reason = "from_pretrained was given a quantization_config"
        elif getattr(config, "distributed_config", None) is not None:
            reason = "from_pretrained was given a distributed_config"
        if reason is None:
            return None, config, device_map
        _logger.warning("moe-router leaves this checkpoint's weights to transformers: %s", reason)
    return choose(config, asked, device_map, *args, **kwargs)


@_wraps(modeling_utils, "convert_and_load_state_dict_in_model")
def _load(
    load: Any, model: Any, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    packed: dict[str, dict[str, Projection]] = {}
    is_ours = _names_us(model.config) and load_config.hf_quantizer is None
    if is_ours := is_ours and _is_cpu(load_config.device_map):
        settings = _settings(model.config)
        is_ours = not settings or _formats.why_left(settings) is None
    if is_ours:
        state_dict = dict(state_dict)
        if weights := _formats.find_quantized(state_dict, settings):
            packed = _read_experts(model, weights, state_dict, load_config.weight_mapping or [])
    results = load(model, state_dict, load_config, *args, **kwargs)
    for path, projections in packed.items():
        _install(model, path, projections)
    if packed:
        described: Any = QuantizationConfigMixin(NAME)  # type: ignore[arg-type]
        model.hf_quantizer, model.is_quantized = PackedQuantizer(described), True
    elif is_ours and not hasattr(model, "hf_quantizer"):
        for config in (model.config, model.config.get_text_config(decoder=True)):
            vars(config).pop("quantization_config", None)  # all is expanded, and is saved so
    return results


def _read_experts(
    model: Any, weights: list[_formats.Quantized], checkpoint: dict[str, Any], conversions: Any
) -> dict[str, dict[str, Projection]]:
    """Gives `checkpoint` the other weights back, to be expanded as they are loaded."""
    for weight in weights:
        weight.check()
    layers, expanded = sort_into_layers(model, weights, conversions)
    packed = {}
    for path, layer in layers.items():
        try:
            packed[path] = _read_layer(layer)
        except UnsupportedError as reason:
            if not hasattr(layer.module, "is_transposed") and not layer.all_weights()[0].is_stack:
                raise UnsupportedError(f"{path} can't be loaded: {reason}") from None
            _logger.warning("moe-router expands the weights of %s: %s", path, reason)
            expanded += layer.all_weights()
        else:
            for name in ("gate_up_proj", "up_proj", "down_proj"):
                vars(layer.module)[private.PARAMETERS].pop(name, None)
    checkpoint.update({weight.name: weight for weight in expanded})
    return packed


def _read_layer(layer: Layer) -> dict[str, Projection]:
    module, router = layer.module, default_router("cpu")
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedError("the contract has no norm after each expert")
    activation = activation_of(module, function_of(module), router)
    if activation is None:
        raise UnsupportedError("the contract lacks their activation")
    read = layer.read()
    # One token, so that what the backend refuses is known now.
    hidden = torch.zeros(1, read["down_proj"].weight.shape[1], dtype=torch.float32, device="cpu")
    projections = read.get("gate_proj"), read["up_proj"], read["down_proj"]
    try:
        run_experts(router, hidden, hidden[:, :1].int(), hidden[:, :1], projections, activation, {})
    except (TypeError, ValueError) as refusal:
        raise UnsupportedError(refusal) from None
    return read


def _install(model: Any, path: str, projections: dict[str, Projection]) -> None:
    family = model.get_submodule(path)
    parameters = vars(family)[private.PARAMETERS]
    biases = {name.removesuffix("_bias"): bias for name, bias in parameters.items()}
    if missing := [name for name, bias in biases.items() if bias.is_meta]:
        raise UnsupportedError(f"the checkpoint has no {missing[0]}_bias for {path}")
    parameters.clear()
    family._is_hf_initialized = True
    if (fused := biases.pop("gate_up_proj", None)) is not None:
        biases["gate_proj"], biases["up_proj"] = halves(fused.detach(), not family.is_concatenated)
    biased = {name: each._replace(bias=biases.get(name)) for name, each in projections.items()}
    experts = PackedExperts(family, biased, default_router("cpu"))
    for module in experts.modules():
        module._is_hf_initialized = True  # type: ignore[assignment]
    block = model.get_submodule(path.rpartition(".")[0])
    setattr(block, path.rpartition(".")[2], experts)
    if experts.weights_on_input:
        for taken in shadows_of(block, TakenBlock):
            taken.remove()
        block.forward = functools.partial(packed_llama4, block)


def _names_us(config: Any) -> bool:
    return getattr(config, "_experts_implementation", None) == NAME


def _settings(config: Any) -> Mapping[str, Any]:
    found: Any = getattr(config, "quantization_config", None)
    found = found or getattr(config.get_text_config(decoder=True), "quantization_config", None)
    return found.to_dict() if hasattr(found, "to_dict") else found or {}


def _is_cpu(device_map: Any) -> bool:
    if isinstance(device_map, Mapping):
        return all(str(device) == "cpu" for device in device_map.values())
    # "auto" and its like take any accelerator.
    return device_map is None or not (torch.cuda.is_available() or torch.xpu.is_available())
