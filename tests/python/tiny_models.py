"""A tiny model of each MoE family in the installed transformers, which its source says it has."""

import contextlib
import copy
import dataclasses
import functools
import json
import re
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.configuration_auto import model_type_to_module_name

from moe_router import Router, _config
from moe_router.transformers import Routes

VOCABULARY = 64
LAYERS = 4
EXPERTS = 12
TOP_K = 3
GATES = tuple(f"model.layers.{layer}.mlp.gate" for layer in range(LAYERS))

_CAUSAL = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
_MULTIMODAL = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
_CORRECTION_BIAS = re.compile(r"(correction_bias|expert_bias|balancing_biases)$")
_IN_MOE = re.compile(r"\.(experts|gate|router|input_linear|output_linear)\.")

# A config field such as n_routed_experts, moe_num_experts or num_experts_per_tok.
_EXPERTS_FIELD = re.compile(r"^    \w*experts\w*: ", re.MULTILINE)


@functools.cache
def moe_model_types():
    """The outermost model type of each folder whose configs count experts."""
    models = Path(transformers.__file__).parent / "models"
    folders = {
        path.parent.name
        for path in models.glob("*/configuration_*.py")
        if _EXPERTS_FIELD.search(path.read_text(encoding="utf-8"))
    }
    types = [name for name in CONFIG_MAPPING if model_type_to_module_name(name) in folders]
    nested = {inner.model_type for name in types for inner in nested_classes(CONFIG_MAPPING[name])}
    return sorted(set(types) - nested)


def nested_classes(config_class):
    for inner in _inner_classes(config_class).values():
        yield inner
        yield from nested_classes(inner)


def counts_experts(config_class):
    names = [field.name for field in dataclasses.fields(config_class)]
    return any("experts" in name or name == "ffn_config" for name in names)


def _inner_classes(config_class):
    return {
        name: spec.get_config_class(spec.model_type)
        if spec.model_type in CONFIG_MAPPING
        else spec.config_class
        for name, spec in config_class.sub_configs_defaults.items()
    }


def _fields(value, names):
    return dict.fromkeys(names.split(), value)


def _mrope(*section):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}


# No routing setting is left at a value that would hide a mistake, such as a scale of 1.
_TINY = {
    **_fields(
        32,
        "hidden_size d_model embed_dim out_hidden_size output_dim text_hidden_size "
        "projector_hidden_size projection_hidden_dim projector_input_dim projector_output_dim "
        "vision_output_dim adapter_out_dim adapter_input_size downsample_hidden_size "
        "thinker_hidden_size decoder_dim encoder_ffn_dim shared_experts_intermediate_size",
    ),
    **_fields(
        16,
        "intermediate_size moe_intermediate_size shared_expert_intermediate_size "
        "ffn_hidden_size expert_ffn_hidden_size moe_shared_expert_intermediate_size "
        "intermediate_size_mlp dense_intermediate_size shared_intermediate_size moe_hidden_size "
        "share_expert_dim router_hidden_size hidden_size_per_layer_input kv_lora_rank "
        "q_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim",
    ),
    **_fields(
        2,
        "num_attention_heads num_key_value_heads n_heads kv_n_heads num_heads index_n_heads "
        "o_groups linear_num_key_heads linear_num_value_heads linear_num_heads topk_group "
        "zero_expert_num swa_num_attention_heads swa_num_key_value_heads "
        "encoder_attention_heads encoder_layers num_code_groups num_quantizers",
    ),
    **_fields(LAYERS, "num_hidden_layers n_layers num_layers"),
    **_fields(1, "depth bos_token_id eos_token_id"),
    **_fields(VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **_fields(0, "pad_token_id"),
    **_fields(EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_fields(TOP_K, "num_experts_per_tok top_k_experts moe_topk moe_top_k moe_k n_group"),
    **_fields(
        1.75,
        "routed_scaling_factor route_scale router_scaling_factor moe_routed_scaling_factor "
        "moe_router_scaling_factor",
    ),
    "moe_router_logit_softcapping": 2.0,
    "enable_moe_block": True,
}

# What else a config class needs, by its model type, or by its name if it has none.
_MIXED = ["linear_attention", "full_attention"] * 2
_SPARSE = ["dense", "sparse", "sparse", "sparse"]
_SAM = {"downsample_channels": [32, 32], "output_channels": 16, "mlp_dim": 16}
_SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {
            "hidden_size": 32,
            "ffn_hidden_size": 16,
            "moe_num_experts": 12,
            "moe_top_k": 3,
        },
    },
    "deepseek_ocr2_sam_vision_model": _SAM,
    "deepseek_ocr2_text": {"mlp_layer_types": _SPARSE},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "diffusion_gemma": {"canvas_length": 7},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"layer_types": ["full_attention"] * LAYERS},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, 2, 8, 12], "adapter_in_dim": 32},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 8], "rope_parameters": _mrope(3, 3, 2)},
    "glm4v_moe_text": {"rope_parameters": _mrope(2, 1, 1)},
    "granitemoehybrid": {"mamba_n_heads": 2, "mamba_chunk_size": 8, "layer_types": _MIXED},
    "hunyuan_v1_moe": {"head_dim": 16, "moe_topk": [3, 2, 1, 3]},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": _MIXED},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": {"hidden_sizes": [8, 8, 8, 8]},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "chunk_size": 8},
    "phimoe": {"num_experts_per_tok": 2, "router_jitter_noise": 0.2},
    "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 16},
    "qwen4_exp_text": {
        **_fields(2, "indexer_n_heads indexer_compress_ratio"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
    },
    "step3p5": {"sliding_window": 8},
    "unlimited_ocr_sam_vision_model": _SAM,
    "zaya": {"num_experts_per_tok": 1},
}


def _tiny_arguments(config_class, changes):
    fields = {field.name for field in dataclasses.fields(config_class)}
    arguments = {name: value for name, value in _TINY.items() if name in fields}
    for name, inner in _inner_classes(config_class).items():
        arguments[name] = _tiny_arguments(inner, changes)
    arguments |= copy.deepcopy(_SPECIAL.get(config_class.model_type or config_class.__name__, {}))
    return arguments | changes if counts_experts(config_class) else arguments


def tiny_config(model_type, **changes):
    """`changes` go to whichever config, outer or inner, counts experts."""
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**_tiny_arguments(config_class, changes))


def tiny_model(model_type, *, with_head=False, **changes):
    config = tiny_config(model_type, **changes)
    torch.manual_seed(0)
    if model_type == "qwen3_omni_moe":
        model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
    else:
        heads = [_MULTIMODAL, _CAUSAL] if with_head else []
        mapping = next(
            each for each in [*heads, transformers.MODEL_MAPPING] if type(config) in each
        )
        model = mapping[type(config)](config)
    # Fresh biases are zero and fresh weights tiny, which would hide most mistakes in routing.
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]])
            elif name.endswith(("per_expert_scale", "gate.global_scale")):
                tensor.uniform_(0.5, 2)
            elif _CORRECTION_BIAS.search(name):
                tensor.normal_(std=0.1)
            elif _IN_MOE.search(name) and tensor.is_floating_point():
                tensor.normal_(mean=float("norm" in name or "scale" in name), std=0.2)
    return model.eval()


def token_ids(batch=2, positions=7):
    return torch.randint(
        2, VOCABULARY, (batch, positions), generator=torch.Generator().manual_seed(1)
    )


def generate(model, tokens=6):
    prompt = token_ids()
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
    )


def torch_calls(model, tokens=None):
    """The names of the torch functions that one pass calls."""
    called = set()

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.add(function.__name__)
            return function(*args, **(kwargs or {}))

    with Spy():
        model(token_ids() if tokens is None else tokens)
    return called


@contextlib.contextmanager
def experts_calls():
    """The options of each layer's eager call of Router.experts within the block."""
    calls, call = [], Router._call

    def spy(router, operation, inputs, options, *rest):
        if operation == "experts" and inputs["hidden_states"].shape[1] > 2:  # not a trial's
            calls.append(options)
        return call(router, operation, inputs, options, *rest)

    with mock.patch.object(Router, "_call", spy):
        yield calls


def with_lora(model, **options):
    """Both factors are random, so that both get a gradient."""
    options = {"target_modules": ["q_proj", "v_proj"], **options}
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


def loss_of(model, tokens=None, **options):
    tokens = token_ids() if tokens is None else tokens
    return model(tokens, labels=tokens, use_cache=False, **options).loss


def take_gradients(model):
    """Those of every parameter that has one. The model is left with none."""
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return found


def assert_same_gradients(found, wanted, tolerance=1e-4):
    """Each within `tolerance` of its own largest entry, or the smallest of them would not count."""
    assert found.keys() == wanted.keys()
    noise = 1e-3 * tolerance * max(each.abs().max() for each in wanted.values())
    assert noise > 0
    for name, gradient in wanted.items():
        error = (found[name] - gradient).abs().max()
        assert error <= tolerance * gradient.abs().max() + noise, name


def random_routes(seed=0, batch=2, positions=7, names=GATES):
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(len(names), batch, positions, EXPERTS, generator=generator)
    return Routes(dict(zip(names, draws.argsort()[..., :TOP_K], strict=True)))


def described(config, layer=None):
    """What the host's table makes of a config or a dict: (routing, model)."""
    found = json.loads(_config.load({"model": config}, {"layer": layer}).describe())
    return found["config"]["routing"], found["model"]
