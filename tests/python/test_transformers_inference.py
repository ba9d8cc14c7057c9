"""Experts by Router.experts, where no gradient is needed. test_families.py tries every family."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from moe_router.transformers import patch, unpatch
from support import randn
from tiny_models import experts_calls, loss_of, tiny_model, token_ids, with_lora

pytestmark = pytest.mark.usefixtures("one_thread", "no_grad")

BLOCKS = ["llama4_text", "dbrx", "jetmoe"]


def pair(model_type, **changes):
    plain = tiny_model(model_type, with_head=True, **changes)
    model = copy.deepcopy(plain)
    assert patch(model).experts_left == {}
    return plain, model


def experts_of(model):
    return [each for each in model.modules() if type(each).__name__.endswith("Experts")]


def assert_same(plain, model, *, natively):
    with experts_calls() as calls:
        torch.testing.assert_close(model(token_ids()).logits, plain(token_ids()).logits)
    assert bool(calls) == natively


@pytest.mark.parametrize(
    ("model_type", "changes", "activation"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "gelu"),
        ("mixtral", {"hidden_act": "gelu_new"}, "gelu_tanh"),
        ("mixtral", {"hidden_act": "relu2"}, "relu2"),
        ("mixtral", {"hidden_act": "gelu_10"}, None),
        ("mixtral", {"hidden_act": "quick_gelu"}, None),
        ("deepseek_v4", {"swiglu_limit": 0.3}, "clamp_silu"),
        ("gpt_oss", {}, "swiglu_oai"),
        ("inkling2", {"mlp_gate_softcap": 0.5, "mlp_up_softcap": 0.7}, "situ"),
    ],
)
def test_an_activation_is_known_by_what_it_computes(model_type, changes, activation):
    plain, model = pair(model_type, **changes)
    with experts_calls() as calls:
        torch.testing.assert_close(model(token_ids()).logits, plain(token_ids()).logits)
    assert {call["activation"] for call in calls} == {activation} - {None}


@pytest.mark.parametrize(
    ("change", "natively"),
    [
        (lambda experts: setattr(experts, "limit", 0.2), True),
        (lambda experts: setattr(experts, "act_fn", ACT2FN["gelu"]), True),
        (lambda experts: setattr(experts, "act_fn", nn.Tanh()), False),
        (lambda experts: experts.act_fn.register_forward_hook(lambda *call: 2 * call[2]), False),
        (lambda experts: setattr(experts, "_apply_gate", lambda rows: rows[:, ::2] * 2), False),
        (lambda experts: experts.down_proj.mul_(2), True),
        (lambda experts: setattr(experts.down_proj, "data", -experts.down_proj), True),
        (lambda experts: setattr(experts, "down_proj", nn.Parameter(-experts.down_proj)), True),
    ],
)
def test_the_next_call_follows_any_change(change, natively):
    plain, model = pair("bailing_hybrid")
    before = model(token_ids()).logits
    for experts in experts_of(plain) + experts_of(model):
        change(experts)
    assert_same(plain, model, natively=natively)
    assert not torch.allclose(model(token_ids()).logits, before)


def test_a_weight_that_is_replaced_is_freed():
    _, model = pair("mixtral")
    model(token_ids())
    storage = weakref.ref(experts_of(model)[0].gate_up_proj.untyped_storage())
    model.bfloat16()
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("model_type", ["mixtral", *BLOCKS])
def test_only_calls_that_nothing_differentiates_are_native(model_type):
    _, model = pair(model_type)
    embedded = randn(1, 3, 32).requires_grad_()

    def is_native(run):
        with experts_calls() as calls, torch.enable_grad():
            run()
        return bool(calls)

    def logits(rows):
        return model(inputs_embeds=rows, use_cache=False).logits

    assert not is_native(lambda: loss_of(model).backward())
    assert not is_native(lambda: checkpoint(logits, embedded, use_reentrant=True))
    assert is_native(torch.inference_mode()(lambda: model(token_ids())))
    model.requires_grad_(False)
    assert is_native(lambda: model(token_ids()))
    assert not is_native(lambda: logits(embedded))


def test_lora_on_experts_counts():
    plain, model = pair("qwen3_moe")
    plain, model = (with_lora(x, target_parameters=["experts.down_proj"]) for x in (plain, model))
    assert_same(plain, model, natively=False)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_compiled_model_runs_them_too(model_type):
    plain, model = pair(model_type, num_hidden_layers=2)
    torch.compiler.reset()
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(token_ids()).logits, plain(token_ids()).logits)
    assert "'experts'" in graphs[0]


@pytest.mark.parametrize("model_type", BLOCKS)
def test_classes_without_implementations_take_ours_by_name_too(model_type, tmp_path):
    plain = tiny_model(model_type, with_head=True)
    plain.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path, experts_implementation="moe_router")
    assert_same(plain, model, natively=True)
    assert_same(plain, pickle.loads(pickle.dumps(model)), natively=True)
    assert_same(plain, load(tmp_path), natively=False)
    with patch(model, experts=False):
        assert_same(plain, model, natively=False)
    assert_same(plain, model, natively=True)
    unpatch(model)
    assert_same(plain, model, natively=False)


def test_experts_that_do_not_say_how_gate_and_up_lie_take_the_grouped_product():
    plain, model = pair("gpt_oss")
    for module in model.modules():
        vars(module).pop("is_concatenated", None)
    assert_same(plain, model, natively=False)


@pytest.mark.parametrize(
    ("child", "hook", "natively"),
    [
        ("experts", lambda *call: 2 * call[2], False),
        ("router", lambda *call: (call[2][1].tanh(), call[2][1]), True),  # all experts, signed
    ],
)
def test_hooks_inside_llama_4s_block_count(child, hook, natively):
    plain, model = pair("llama4_text")
    for each in (plain, model):
        for layer in each.model.layers[1::2]:
            getattr(layer.feed_forward, child).register_forward_hook(hook)
    assert_same(plain, model, natively=natively)
