"""Gives vLLM's expert layers on a CPU a method that runs our kernel."""

import platform
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

from moe_router._engines import dense, expert_weights, experts, formats
from moe_router._engines import vllm_release as release
from moe_router._engines.expert_weights import Sizes
from moe_router._engines.experts import FEATURE, Activation
from moe_router._engines.formats import Format
from moe_router._engines.hooking import features_off, hook, optional
from moe_router._engines.routers import Routers

_LAYERS = "vllm.model_executor.layers"
_Layer = optional(FEATURE, f"{release.MOE}.routed_experts:RoutedExperts")
_Method = optional(FEATURE, f"{release.MOE}.fused_moe_method_base:FusedMoEMethodBase")
_linear = optional(FEATURE, f"{_LAYERS}.linear")
_Embedding = optional(FEATURE, f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding")

_QUANTIZATION = f"{_LAYERS}.quantization"
_READERS: formats.Readers = {
    f"{release.MOE}:UnquantizedFusedMoEMethod": lambda *_, **__: formats.FLOAT,
    f"{_QUANTIZATION}.fp8:Fp8MoEMethod": formats.of_fp8_config,
    f"{_QUANTIZATION}.modelopt:ModelOptFp8MoEMethod": lambda *_, **__: formats.TENSOR_FP8,
    f"{_QUANTIZATION}.modelopt:ModelOptMxFp8FusedMoE": lambda *_, **__: formats.MXFP8,
    f"{_QUANTIZATION}.modelopt:ModelOptNvFp4FusedMoE": formats.of_nvfp4_config,
    f"{_QUANTIZATION}.mxfp4:GptOssMxfp4MoEMethod": lambda *_, **__: formats.MXFP4,
    f"{_QUANTIZATION}.mxfp4:Mxfp4MoEMethod": lambda *_, **__: formats.MXFP4,
}


class MoeRouterMethod(_Method or object):  # type: ignore[misc]
    """Without a `moe_kernel`, vLLM's runner does the shared experts and all communication."""

    supports_eplb = True

    def __init__(self, moe: Any, chosen: experts.Experts) -> None:
        super().__init__(moe)
        self.experts, self._bias = chosen, "bias" if moe.has_bias else ""

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        shard, ranks = intermediate_size_per_partition, self.moe.tp_size
        return hidden_size, expert_weights.padded_shard(self.experts.format, shard, ranks)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        lengths = num_experts, hidden_size, intermediate_size_per_partition
        self._sizes = Sizes(*lengths, self.moe.tp_size, self.moe.is_act_and_mul, params_dtype)
        load = attributes["weight_loader"]
        expert_weights.create(layer, self.experts.format, self._sizes, self._bias, load)

    def process_weights_after_loading(self, layer: Any) -> None:
        on_input = layer.apply_router_weight_on_input
        self.experts.bind(layer, self._sizes, self._bias, weights_on_input=on_input)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, *_: Any, **__: Any
    ) -> Any:
        return self.experts.run(x, topk_weights, topk_ids, layer.expert_map)


def install(routers: Routers) -> None:
    if release.platform.device_type != "cpu" or routers.replace_experts is False:
        return
    if FEATURE not in features_off and hook(
        f"{release.MOE}.routed_experts:RoutedExperts._get_quant_method",
        partial(_get_quant_method, routers),
        ("prefix", "quant_config", "moe_config"),
        feature=FEATURE,
    ):
        target = "vllm.model_executor.model_loader.utils:initialize_model"
        hook(target, partial(_initialize_model, routers), feature="expanding dense layers")


def layers_of(model: Any) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if isinstance(each, _Layer or ())}


def _get_quant_method(
    routers: Routers,
    original: Callable[..., Any],
    layer: Any,
    prefix: str,
    quant_config: Any,
    moe_config: Any,
) -> Any:
    vllms = partial(original, layer, prefix, quant_config, moe_config)
    chosen = layer._moe_experts = experts.choose(
        routers,
        _format(layer, prefix, quant_config, vllms),
        _activation(moe_config),
        _obstacle(layer, moe_config),
        lambda _: _has_tuned_kernels() and _runs_here(vllms),
    )
    if isinstance(chosen, experts.Experts):
        return MoeRouterMethod(moe_config, chosen)
    try:
        return vllms()
    except Exception:
        routers.warn(f"left the experts {prefix}: {chosen}")  # vLLM stops before our usual line
        raise


def _format(layer: Any, prefix: str, config: Any, vllms: Callable[[], Any]) -> Format | None:
    if formats.is_compressed_tensors(config):
        names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        projections = [f"{prefix}.0.{name}" for name in names if name]
        return formats.of_compressed_tensors(config, layer, projections)
    if config is None:
        return formats.FLOAT
    try:
        return formats.of_method(_READERS, vllms)
    except (NotImplementedError, ValueError):  # another format, which vLLM will refuse again
        return None


def _activation(moe: Any) -> Activation | str:
    name, limit = moe.activation.value.removesuffix("_no_mul"), moe.swiglu_limit or None
    match name, moe.swiglu_alpha, moe.swiglu_beta:
        case "silu", None | 1, None | 0 if limit is not None and moe.is_act_and_mul:
            return Activation("clamp_silu", limit)
        case "silu" | "gelu" | "gelu_tanh" | "relu2", None | 1, None | 0 if limit is None:
            return Activation(name)
        case "swigluoai", alpha, None | 1:
            return Activation("swiglu_oai", limit or 7.0, None, alpha or 1.702, interleaved=True)
        case "swigluoai_uninterleave", alpha, 1:
            return Activation("swiglu_oai", limit, None, alpha or 1.0)
        case "swiglustep", _, _:
            return Activation("silu_clamp", limit or 7.0)
        case "situ", _, _:
            return Activation(name, moe.activation_situ_beta, moe.activation_situ_linear_beta)
    return (
        f"we lack its activation, {moe.activation.value} with limit {limit}, "
        f"alpha {moe.swiglu_alpha} and beta {moe.swiglu_beta}"
    )


def _obstacle(layer: Any, moe: Any) -> str | None:
    if moe.is_lora_enabled:
        return experts.LORA
    if moe.moe_backend != "auto":
        return f"--moe-backend asks for {moe.moe_backend}"
    if getattr(layer.quant_config, "online_quantization_config", None):
        return "vLLM is to quantize it as it loads"
    if type(layer).forward_modular is not _Layer.forward_modular:
        return f"{type(layer).__name__} runs them in its own way"
    return None


def _has_tuned_kernels() -> bool:
    zentorch = hasattr(torch.ops.zentorch, "zentorch_fused_moe")
    return zentorch or release.has_amx() or platform.machine() != "x86_64"


def _runs_here(vllms: Callable[[], Any]) -> bool:
    try:
        kernel = vllms().experts_cls
    except (NotImplementedError, ValueError):
        return False
    # Some methods name a GPU's kernel without looking.
    return kernel is not None and bool(kernel._supports_current_device())


def _initialize_model(
    routers: Routers, original: Callable[..., Any], vllm_config: Any, **options: Any
) -> Any:
    config = vllm_config.quant_config
    if not dense.must_expand(routers, config, has_fp8_kernel=release.has_amx()):
        return original(vllm_config, **options)
    vllms = config.get_quant_method

    def get_quant_method(layer: Any, prefix: str) -> Any:
        if isinstance(layer, _linear.LinearBase):
            return _linear.UnquantizedLinearMethod()
        return None if isinstance(layer, _Embedding) else vllms(layer, prefix)

    with mock.patch.object(config, "get_quant_method", get_quant_method):
        model = original(vllm_config, **options)
    dense.expand_on_load(routers, model, layers_of(model).values())
    return model
