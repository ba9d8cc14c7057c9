"""SGLang's layers, as each release makes them, and its select_experts without the adapter."""

import inspect

import torch
import transformers
from engine_support import EXPERTS, TOP_K, assert_same_routes, batch, bias, release
from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe import hash_topk, topk
from sglang.srt.model_loader import loader

OLDEST = release("sglang") < (0, 5, 23)
GROUPS = {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 3}

if not OLDEST:
    from sglang.srt.configs.shared_experts import SharedExpertsConfig


def make_config(biased=False, shared=0, top_k=TOP_K, **flags):
    slots = {"num_fused_shared_experts": shared}
    return topk.TopKConfig(
        top_k=top_k + shared,
        correction_bias=bias() if biased else None,
        torch_native=True,
        **(slots if OLDEST else {"shared_experts": SharedExpertsConfig(**slots)}),
        **flags,
    )


def make_hash_layer(shared, **flags):
    if OLDEST:
        return hash_topk.HashTopK(TOP_K + shared, EXPERTS, shared, 50, layer_id=0, **flags)
    slots = SharedExpertsConfig(num_fused_shared_experts=shared)
    with runtime_context.get_model().override(shared_experts=slots):
        return hash_topk.HashTopK(TOP_K, EXPERTS, vocab_size=50, layer_id=0, **flags)


def native_select(*args, **kwargs):
    return inspect.unwrap(topk.select_experts)(*args, **kwargs)


def compare(config, **options):
    ours = topk.select_experts(*batch(), config, **options)
    assert_same_routes(ours, native_select(*batch(), config, **options))
    assert torch.equal(ours.router_logits, batch()[1])
    return ours


TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
}


def tiny_qwen(experts=24):
    return transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"], moe_intermediate_size=32, num_experts=experts, **TINY
    )


def build_model(config, folder):
    config.save_pretrained(folder)
    return loader._initialize_model(ModelConfig(str(folder)), LoadConfig())
