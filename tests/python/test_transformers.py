"""Patching in depth. test_families.py tries every family."""

import copy
import logging
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moe_router
from moe_router import InvalidArgumentError
from moe_router.transformers import patch, record, replay, unpatch
from support import ROOT, run
from tiny_models import (
    EXPERTS,
    GATES,
    assert_same_gradients,
    generate,
    loss_of,
    take_gradients,
    tiny_model,
    token_ids,
    torch_calls,
    with_lora,
)

pytestmark = pytest.mark.usefixtures("one_thread", "no_grad")


@pytest.fixture
def model():
    return tiny_model("minimax_m2", with_head=True)


def calls_topk(model):
    return "topk" in torch_calls(model)


def test_the_adapter_is_an_attribute_of_the_package():
    assert moe_router.__getattr__("transformers").patch is patch
    assert not hasattr(moe_router, "transformer")


def test_patch_takes_the_selection_away_from_torch_until_undone(model):
    patched = patch(model)
    assert (patched.taken, patched.left) == (GATES, {})
    assert not calls_topk(model)
    patched.undo()
    assert calls_topk(model)
    patch(model)
    patch(model)
    unpatch(model)
    assert calls_topk(model)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("model_type", ["minimax_m2", "deepseek_v3"])
def test_a_patched_model_generates_the_same_tokens_compiled_too(model_type, backend):
    model = tiny_model(model_type, with_head=True, num_hidden_layers=2, first_k_dense_replace=0)
    wanted = generate(model)
    patch(model)
    assert torch.equal(generate(model), wanted)

    operators = []

    def spy(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend=spy, fullgraph=True)
    assert torch.equal(generate(model), wanted)
    assert any("moe_router" in name for name in operators)
    assert not any("topk" in name or "histc" in name for name in operators)


@pytest.mark.parametrize("exact_gate", [False, True])
def test_blocks_that_are_compiled_one_by_one_share_a_graph(model, exact_gate):
    wanted, graphs = model(token_ids()).logits, []
    patch(model, exact_gate=exact_gate)

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in model.model.layers:
        layer.mlp.compile(backend=backend, fullgraph=True)
    torch.testing.assert_close(model(token_ids()).logits, wanted)
    assert len(graphs) == 1


@pytest.mark.parametrize("patch_first", [False, True])
def test_patch_and_unpatch_work_behind_accelerates_wrapper(model, patch_first):
    if patch_first:
        patch(model)
    for name in GATES:
        add_hook_to_module(model.get_submodule(name), ModelHook())
    assert patch(model).taken == GATES
    assert not calls_topk(model)
    unpatch(model)
    assert calls_topk(model)


def test_one_log_line_names_what_was_taken_and_what_was_left(model, caplog):
    model.model.layers[1].mlp.gate.top_k = 1
    model.model.layers[2].mlp.gate.forward = lambda *arguments: None
    with caplog.at_level(logging.INFO, logger="moe_router.transformers"):
        patched = patch(model)
    assert patched.taken == (GATES[0], GATES[3])
    assert "does not route as its config says" in patched.left[GATES[1]]
    assert "has replaced" in patched.left[GATES[2]]
    (line,) = caplog.messages
    assert "took model.layers.{0,3}.mlp.gate" in line
    assert all(reason in line for reason in patched.left.values())


def test_a_router_that_weighs_otherwise_than_its_config_says_is_left():
    model = tiny_model("deepseek_v3", with_head=True, first_k_dense_replace=1)
    model.model.layers[2].mlp.gate.routed_scaling_factor = 1.0
    assert list(patch(model).left) == [GATES[2]]


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda gate: setattr(gate, "top_k", EXPERTS + 1), "RuntimeError"),
        (lambda gate: setattr(gate, "top_k", None), "TypeError"),
        (lambda gate: delattr(gate, "top_k"), "AttributeError"),
    ],
)
def test_a_router_that_fails_on_trial_tokens_is_left(model, spoil, error):
    spoil(model.model.layers[1].mlp.gate)
    left = patch(model).left
    assert list(left) == [GATES[1]]
    assert f"fails on trial tokens ({error}" in left[GATES[1]]


def test_a_router_whose_weights_are_elsewhere_is_tried_all_the_same(model):
    offloaded, partitioned = (layer.mlp.gate for layer in model.model.layers[:2])
    partitioned.weight.ds_shape = partitioned.weight.shape
    offloaded.to("meta")._hf_hook = SimpleNamespace(execution_device="cpu")  # as accelerate does
    partitioned.weight.data, partitioned.weight.ds_id = torch.empty(0), 0  # as ZeRO-3 does
    assert patch(model).taken == GATES
    offloaded.top_k = partitioned.top_k = 1
    assert patch(model).taken == GATES[2:]


def test_a_class_from_a_models_own_code_is_left_whatever_its_name(model):
    class MiniMaxM2TopKRouter(torch.nn.Module):
        def forward(self):
            pass

    model.model.layers[0].mlp.gate = MiniMaxM2TopKRouter()
    assert "does not know the class" in patch(model).left[GATES[0]]


def test_a_refused_family_and_a_dense_model_are_left_with_the_reason():
    patched = patch(tiny_model("switch_transformers", num_decoder_layers=4))
    assert patched.taken == ()
    assert {"capacity" in reason for reason in patched.left.values()} == {True}
    assert "dense" in patch(tiny_model("llama")).left[""]


def test_wrong_settings_raise_and_leave_the_model_as_it_was(model):
    with pytest.raises(moe_router.RouterError, match="no_such_backend"):
        patch(model, backend="no_such_backend")
    assert calls_topk(model)
    patch(model, backend="cpu_generic")
    for settings in ({"thread": 1}, {"routing": {"top_k": 1}}, {"backend": "no_such_backend"}):
        with pytest.raises(moe_router.RouterError):
            patch(model, **settings)
    assert not calls_topk(model)
    with pytest.raises(InvalidArgumentError, match="meta device"):
        patch(model.to("meta"))
    with pytest.raises(TypeError, match="no transformers model"):
        patch(torch.nn.Linear(2, 2))


def test_patch_asks_a_backend_only_for_what_it_uses(model):
    """With the gate among them, cpu_amx would map oneDNN and ask Linux for AMX."""

    def served(**settings):
        patch(model, **settings)
        router = model.get_submodule(GATES[0]).forward.__self__.router
        return [router.serves(name) for name in ("forced_ids", "hidden_states")]

    assert served() == [True, False]
    assert served(exact_gate=True) == [True, True]


def test_a_backend_of_abi_1_0_selects_and_replays_and_the_rest_is_left(model, older):
    settings = {key: older[key] for key in ("backend", "plugin_dirs")}
    wanted = model(token_ids()).logits
    patched = patch(model, exact_gate=True, **settings)
    assert patched.taken == tuple(patched.gates_left) == GATES
    assert (patched.experts_taken, len(patched.experts_left)) == ((), len(GATES))
    with record(model) as routes:
        model(token_ids())
    with replay(model, routes):
        torch.testing.assert_close(model(token_ids()).logits, wanted)
    rules = {"phimoe": "sparsemixer", "kolibri1": "bias_target", "inkling_mm_model": "shared_w"}
    for model_type, setting in rules.items():
        left = patch(tiny_model(model_type), **settings).left
        assert {setting in reason for reason in left.values()} == {True}


def test_a_patched_model_follows_its_weights_and_can_be_copied(model, tmp_path):
    other = copy.deepcopy(model)
    other.model.layers[0].mlp.gate.weight.neg_()
    other.model.layers[1].mlp.e_score_correction_bias.neg_()
    before, after = model(token_ids()).logits, other(token_ids()).logits
    patch(model)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.save_pretrained(tmp_path)
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model(token_ids()).logits, after)
    for each in (*copies, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        torch.testing.assert_close(each(token_ids()).logits, before)
    assert not any(map(calls_topk, copies))


def test_a_backend_with_only_the_required_features_serves_a_model(model, tmp_path):
    library, api = tmp_path / "libmoe_router_template.so", ROOT / "plugin_api"
    flags = ["-shared", "-fPIC", '-DBACKEND_NAME="template"', "-I", api / "include"]
    run("cc", *flags, *(api / "template").glob("*.c"), "-o", library, "-lm")
    with torch.enable_grad():
        loss_of(model).backward()
        wanted = take_gradients(model)
        patched = patch(model, backend=str(library))
        assert (patched.taken, len(patched.experts_left)) == (GATES, len(GATES))
        loss_of(model).backward()
    assert_same_gradients(take_gradients(model), wanted)
    assert not calls_topk(model)


def test_router_logits_are_still_reported(model):
    wanted = model(token_ids(), output_router_logits=True)
    patch(model)
    found = model(token_ids(), output_router_logits=True)
    torch.testing.assert_close(found.router_logits, wanted.router_logits)
    torch.testing.assert_close(found.aux_loss, wanted.aux_loss)


class ValueHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model = model


def with_checkpoint_wrappers(model):
    layers = model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(torch.compile(layer))
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        torch.nn.DataParallel,
        ValueHead,
        with_checkpoint_wrappers,
        lambda model: torch.compile(with_lora(model, target_parameters=["gate.weight"])),
        lambda model: with_lora(model, modules_to_save=["gate"]),
    ],
)
def test_wrappers_change_no_name(model, wrap):
    patched = patch(wrap(model))
    assert (patched.taken, patched.left) == (GATES, {})
    assert patched.experts_taken == tuple(name.replace("gate", "experts") for name in GATES)


def test_two_models_in_one_module_keep_their_own_names(model):
    pair = torch.nn.ModuleDict({"policy": torch.compile(model), "ref": copy.deepcopy(model)})
    assert patch(pair).taken == tuple(f"{role}.{name}" for role in pair for name in GATES)


def test_a_wrapped_router_still_leaves_its_blocks_scale_to_the_block():
    model = with_lora(tiny_model("laguna", with_head=True), target_parameters=["gate.weight"])
    wanted = model(token_ids()).logits
    assert patch(model).left == {}
    torch.testing.assert_close(model(token_ids()).logits, wanted)
