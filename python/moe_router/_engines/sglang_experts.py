"""Gives SGLang's expert layers on a CPU a method that runs our kernel."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

from moe_router._engines import (
    VARIABLE,
    dense,
    expert_weights,
    experts,
    formats,
    sglang_attention,
    tables,
)
from moe_router._engines import sglang_release as release
from moe_router._engines.expert_weights import Sizes
from moe_router._engines.experts import FEATURE, Activation
from moe_router._engines.formats import Format
from moe_router._engines.hooking import features_off, optional
from moe_router._engines.routers import Routers
from moe_router._errors import UnsupportedError

_QUANTIZATION = "sglang.srt.layers.quantization"
_Method = optional(FEATURE, f"{_QUANTIZATION}.base_config:FusedMoEMethodBase")
_unquantized = optional(FEATURE, f"{_QUANTIZATION}.unquant")
_Linear = optional(FEATURE, "sglang.srt.layers.linear:LinearBase")
_Embedding = optional(FEATURE, "sglang.srt.layers.vocab_parallel_embedding:VocabParallelEmbedding")
_Result = optional(FEATURE, f"{release.MOE}.token_dispatcher:StandardCombineInput")
_utils = optional(FEATURE, "sglang.srt.utils")
_Mxfp4Config = optional("MXFP4", f"{_QUANTIZATION}.mxfp4:Mxfp4Config")

_READERS: formats.Readers = {
    f"{_QUANTIZATION}.unquant:UnquantizedFusedMoEMethod": lambda *_, **__: formats.FLOAT,
    f"{_QUANTIZATION}.fp8:Fp8MoEMethod": formats.of_fp8_config,
    f"{_QUANTIZATION}.modelopt_quant:ModelOptFp8MoEMethod": lambda _: formats.TENSOR_FP8,
    f"{_QUANTIZATION}.modelopt_quant:ModelOptNvFp4FusedMoEMethod": formats.of_nvfp4_config,
    f"{_QUANTIZATION}.mxfp4:Mxfp4MoEMethod": lambda *_, **__: formats.MXFP4,
}
# Outside CUDA these blocks apply routed_scaling_factor. All others count on the expert kernel.
SCALING_BLOCKS = {
    "DeepseekV2MoE",
    "Glm4MoeLiteSparseMoeBlock",
    "Glm4MoeSparseMoeBlock",
    "MiniCPM5Moe",
}


class MoeRouterMethod(_Method or object):  # type: ignore[misc]
    runner = None
    factor = 1.0
    _expert_map = None

    def __init__(self, layer: Any, chosen: experts.Experts) -> None:
        super().__init__()
        config = self.moe_runner_config = layer.moe_runner_config
        self.experts, self.quant_config = chosen, layer.quant_config
        self._bias = "weight_bias" if layer.with_bias else ""
        ranks = 1 if layer.use_presharded_weights else layer.moe_tp_size
        shard = layer.intermediate_size_per_partition
        shard = expert_weights.padded_shard(chosen.format, shard, ranks)
        lengths = layer.num_local_experts, layer.hidden_size, shard
        self._sizes = Sizes(*lengths, ranks, config.is_gated, config.params_dtype)

    def create_weights(self, layer: Any, weight_loader: Callable[..., Any], **_: Any) -> None:
        expert_weights.create(layer, self.experts.format, self._sizes, self._bias, weight_loader)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        pass

    def process_weights_after_loading(self, layer: Any) -> None:
        on_input = self.moe_runner_config.apply_router_weight_on_input
        self.experts.bind(layer, self._sizes, self._bias, weights_on_input=on_input)
        if layer.moe_ep_size > 1:
            # Our call maps the ids at no cost, and on PyPI's build the dispatcher can't.
            layer.dispatcher.skip_local_expert_mapping = True
            shared = layer.num_fused_shared_experts
            sizes = layer.num_experts - shared, shared, layer.moe_ep_size, layer.moe_ep_rank
            self._expert_map = tables.table(torch.device("cpu"), tables.local_ids, *sizes)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        weights, ids = dispatch_output.topk_output[:2]
        output = self.experts.run(dispatch_output.hidden_states, weights, ids, self._expert_map)
        return _Result(output if self.factor == 1 else output.mul_(self.factor))


def install(routers: Routers) -> None:
    platforms = optional(FEATURE, "sglang.srt.platforms")
    if routers.replace_experts is False or FEATURE in features_off or _has_amx():
        return
    # PyPI's build finds no platform where there is no GPU.
    if _utils.is_cpu() or type(platforms.current_platform) is platforms.SRTPlatform:
        sglang_attention.install()
        if _Mxfp4Config:
            optional("MXFP4", _QUANTIZATION).QUANTIZATION_METHODS.setdefault("mxfp4", _Mxfp4Config)


def build_model(routers: Routers, build: Callable[[], Any], config: Any, device: str) -> Any:
    """`config` is SGLang's description of the checkpoint's quantization, or None."""
    if device != "cpu" or routers.replace_experts is False or FEATURE in features_off:
        return build()
    expands = dense.must_expand(routers, config, has_fp8_kernel=_has_amx())
    with contextlib.ExitStack() as patches:
        if config is not None:
            ours = partial(_get_quant_method, routers, config.get_quant_method, expands)
            patches.enter_context(mock.patch.object(config, "get_quant_method", ours))
            if _Mxfp4Config:
                patches.enter_context(_patch_mxfp4_configs(routers))
        model = build()
    layers = layers_of(model)
    for name, layer in layers.items():
        # Inkling marks a layer only once it is built, with its method.
        if isinstance(layer.quant_method, MoeRouterMethod) and (obstacle := _obstacle(layer)):
            raise UnsupportedError(
                f"we can't run {name}: {obstacle}. Set `replace_experts: false` in {VARIABLE}'s "
                "file to leave the experts to SGLang"
            )
        # Nothing is asked of a layer's config if it has none, and its parameters suit us.
        unquantized = type(layer.quant_method) is _unquantized.UnquantizedFusedMoEMethod
        if unquantized and (method := _choose(routers, layer, formats.FLOAT)):
            del layer.quant_method  # a torch module, which nothing else may overwrite
            layer.quant_method = method
        block = model.get_submodule(name.rpartition(".")[0])
        scales = SCALING_BLOCKS.intersection(kind.__name__ for kind in type(block).__mro__)
        if isinstance(layer.quant_method, MoeRouterMethod) and not scales:
            layer.quant_method.factor = layer.moe_runner_config.routed_scaling_factor or 1.0
    if expands:
        dense.expand_on_load(routers, model, layers.values())
    return model


def layers_of(model: Any) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, release.FusedMoE)}


def _patch_mxfp4_configs(routers: Routers) -> Any:
    """Kimi K3 makes a config of its own for its experts."""
    sglangs = _Mxfp4Config.get_quant_method

    def ours(config: Any, layer: Any, prefix: str) -> Any:
        return _get_quant_method(routers, partial(sglangs, config), False, layer, prefix)

    return mock.patch.object(_Mxfp4Config, "get_quant_method", ours)


def _get_quant_method(
    routers: Routers, sglangs: Callable[..., Any], expands: bool, layer: Any, prefix: str
) -> Any:
    if expands and isinstance(layer, _Linear):
        return _unquantized.UnquantizedLinearMethod()
    if expands and isinstance(layer, _Embedding):
        return None
    if isinstance(layer, release.FusedMoE):
        form = _format(layer, prefix, partial(sglangs, layer, prefix))
        if form is not formats.FLOAT and (method := _choose(routers, layer, form)):
            return method
    return sglangs(layer, prefix)


def _choose(routers: Routers, layer: Any, form: Format | None) -> MoeRouterMethod | None:
    config = layer.moe_runner_config
    chosen = layer._moe_experts = experts.choose(
        routers, form, _activation(config), _obstacle(layer), partial(_has_amx_kernel, layer)
    )
    return None if isinstance(chosen, str) else MoeRouterMethod(layer, chosen)


def _format(layer: Any, prefix: str, sglangs: Callable[[], Any]) -> Format | None:
    if not formats.is_compressed_tensors(layer.quant_config):
        return formats.of_method(_READERS, sglangs)
    projections = [f"{prefix}.0.{name}_proj" for name in ("gate", "up", "down")]
    form = formats.of_compressed_tensors(layer.quant_config, layer, projections)
    # SGLang's models load such a layer under gpt-oss's names.
    renamed = form and form.name == "MXFP4" and getattr(layer, "serves_fused_mxfp4", True)
    return formats.MXFP4 if renamed else form


def _activation(config: Any) -> Activation | str:
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if name == "situ" and config.is_gated:
        return Activation(name, alpha or 4.0, limit)
    if name == "silu" and config.is_gated:
        if alpha is not None and config.gemm1_beta in (None, 1):
            return Activation("swiglu_oai", limit, None, alpha, config.gate_up_interleaved)
        if alpha is None and limit is not None:
            return Activation("silu_clamp", limit)
        if alpha is None and config.swiglu_limit:
            return Activation("clamp_silu", config.swiglu_limit)
    limit = limit or config.swiglu_limit
    if alpha is None and not limit and name in ("silu", "gelu", "gelu_tanh", "relu2"):
        return Activation(name)
    return f"we lack its activation, {name} with limit {limit} and alpha {alpha}"


def _obstacle(layer: Any) -> str | None:
    lora, moe = release.context.get_lora(), release.context.get_exec().moe
    if lora.enable_lora or lora.lora_paths:
        return experts.LORA
    if getattr(layer, "inference_moe_w13_interleaved", False):
        return "its gate and up are interleaved (inference_moe_w13_interleaved)"
    if layer.moe_runner_config.no_combine:
        return "the model takes each expert's output apart"
    if moe.moe_a2a_backend != "none":
        return f"--moe-a2a-backend asks for {moe.moe_a2a_backend}"
    if moe.moe_runner_backend not in ("auto", "triton"):
        return f"--moe-runner-backend asks for {moe.moe_runner_backend}"
    return None


def _has_amx() -> bool:
    return bool(_utils.is_cpu() and _utils.cpu_has_amx_support())


def _has_amx_kernel(layer: Any, form: Format) -> bool:
    if form is formats.FLOAT:
        return _has_amx()
    served = form.name, layer.quant_config.get_name()
    return _has_amx() and served in (("block FP8", "fp8"), ("MXFP4", "mxfp4"))
