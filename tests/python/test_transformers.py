"""Patching, recording and replay in depth. test_families.py tries every family."""

import copy
import logging
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file

import moe_router
from moe_router import InvalidArgumentError, UnsupportedError
from moe_router.transformers import Routes, patch, record, replay, unpatch
from tiny_models import EXPERTS, tiny_model, token_ids

pytestmark = pytest.mark.usefixtures("one_thread")

GATES = tuple(f"model.layers.{layer}.mlp.gate" for layer in range(4))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return tiny_model("minimax_m2", with_head=True)


def generate(model, tokens=6):
    prompt = token_ids()
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
    )


def calls_topk(model):
    called = set()

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.add(function)
            return function(*args, **(kwargs or {}))

    with Spy():
        model(token_ids())
    return bool(called & {torch.topk, torch.Tensor.topk})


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
    model.set_experts_implementation("batched_mm")
    model.forward = torch.compile(model.forward, backend=spy, fullgraph=True)
    assert torch.equal(generate(model), wanted)
    assert "moe_router.route.default" in operators
    assert not any("topk" in name for name in operators)


def test_one_log_line_names_what_was_taken_and_what_was_left(model, caplog):
    model.model.layers[1].mlp.gate.top_k = 1
    model.model.layers[2].mlp.gate.forward = lambda *arguments: None
    with caplog.at_level(logging.INFO, logger="moe_router.transformers"):
        patched = patch(model)
    assert patched.taken == (GATES[0], GATES[3])
    assert "does not route as its config says" in patched.left[GATES[1]]
    assert "already replaced" in patched.left[GATES[2]]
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
def test_a_router_that_fails_on_trial_rows_is_left(model, spoil, error):
    spoil(model.model.layers[1].mlp.gate)
    left = patch(model).left
    assert list(left) == [GATES[1]]
    assert f"fails on trial rows ({error}" in left[GATES[1]]


def test_a_router_whose_weights_are_elsewhere_is_taken_without_a_trial(model):
    offloaded, partitioned = (layer.mlp.gate for layer in model.model.layers[:2])
    offloaded.to("meta")._hf_hook = SimpleNamespace(execution_device="cpu")  # as accelerate does
    partitioned.weight.data, partitioned.weight.ds_id = torch.empty(0), 0  # as ZeRO-3 does
    assert patch(model).taken == GATES


def test_a_class_from_a_models_own_code_is_left_whatever_its_name(model):
    class MiniMaxM2TopKRouter(torch.nn.Module):
        def forward(self):
            pass

    model.model.layers[0].mlp.gate = MiniMaxM2TopKRouter()
    assert "does not know the class" in patch(model).left[GATES[0]]


def test_a_refused_family_and_a_dense_model_are_left_with_the_reason():
    patched = patch(tiny_model("phimoe"))
    assert patched.taken == ()
    assert ["sparse mixer" in reason for reason in patched.left.values()] == [True] * 4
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


def test_router_logits_are_still_reported(model):
    wanted = model(token_ids(), output_router_logits=True)
    patch(model)
    found = model(token_ids(), output_router_logits=True)
    torch.testing.assert_close(found.router_logits, wanted.router_logits)
    torch.testing.assert_close(found.aux_loss, wanted.aux_loss)


def test_a_gradient_through_a_patched_router_is_an_error(model):
    patch(model)
    with torch.enable_grad():
        loss = model(token_ids(), labels=token_ids()).loss
        with pytest.raises(UnsupportedError, match="no gradient"):
            loss.backward()


@pytest.mark.parametrize("model_type", ["minimax_m2", "jetmoe", "inkling2_loop", "deepseek_v4"])
def test_routes_recorded_step_by_step_are_those_of_one_pass(model_type):
    model = tiny_model(model_type, with_head=True)
    patch(model)
    with record(model) as stepwise:
        tokens = generate(model)
    with record(model) as at_once:
        model(tokens[:, :-1])
    torch.testing.assert_close(stepwise.ids, at_once.ids)


def test_a_changed_model_replays_stored_routes_with_its_own_weights(model, tmp_path):
    patch(model)
    with record(model) as routes:
        tokens = generate(model)[:, :-1]
    routes.save(tmp_path / "routes.safetensors")
    trained = copy.deepcopy(model)
    trained.model.layers[0].mlp.gate.weight.neg_()

    seen = []
    trained.model.layers[0].mlp.gate.register_forward_hook(lambda *call: seen.append(call[-1]))
    with replay(trained, Routes.load(tmp_path / "routes.safetensors")):
        trained(tokens)
    trained(tokens)
    (logits, weights, ids), (_, _, free_ids) = seen
    assert torch.equal(ids, routes.ids[GATES[0]].flatten(0, 1))
    assert not torch.equal(free_ids, ids)
    scores = logits.sigmoid().gather(1, ids)
    torch.testing.assert_close(weights, scores / scores.sum(1, keepdim=True))


def test_a_compiled_model_records_too(model):
    patch(model)
    with record(model) as wanted:
        model(token_ids())
    compiled = torch.compile(model, backend="eager")
    with record(compiled) as routes:
        compiled(token_ids())
    torch.testing.assert_close(routes.ids, wanted.ids)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ids: ids[:, :-1], "needs 7 positions, and the routes hold 6"),
        (lambda ids: ids.repeat(1, 2, 1), "replayed 7 of 14"),
        (lambda ids: ids[:1], "batch of 2"),
        (lambda ids: ids[..., :2], r"\[batch, positions, 3\]"),
        (lambda ids: ids.float(), "int32 or int64"),
        (lambda ids: ids + EXPERTS, "outside 0 to 11"),
        (lambda ids: ids - EXPERTS, "outside 0 to 11"),
    ],
)
def test_routes_that_do_not_fit_are_refused(model, spoil, message):
    patch(model)
    with record(model) as routes:
        wanted = model(token_ids()).logits
    routes.ids[GATES[2]] = spoil(routes.ids[GATES[2]])
    with pytest.raises(InvalidArgumentError, match=message), replay(model, routes):
        model(token_ids())
    assert torch.equal(model(token_ids()).logits, wanted)


def test_misuse_of_recording_says_what_is_wrong(model):
    with pytest.raises(InvalidArgumentError, match="call patch"), record(model):
        pass
    patch(model)
    with record(model) as routes:
        model(token_ids())
        with pytest.raises(InvalidArgumentError, match="already recording"), record(model):
            pass
        with pytest.raises(InvalidArgumentError, match="block of its own"):
            model(token_ids(batch=3))
    foreign = Routes({"h.0.router": routes.ids[GATES[0]]})
    with pytest.raises(InvalidArgumentError, match=r"h\.0\.router"), replay(model, foreign):
        pass
    with pytest.raises(InvalidArgumentError, match="nothing for"), replay(model, Routes()):
        model(token_ids())


def test_only_files_of_our_format_and_version_load(tmp_path):
    path = tmp_path / "routes"
    path.write_text("text")
    with pytest.raises(InvalidArgumentError, match="not a safetensors file"):
        Routes.load(path)
    save_file({"ids": torch.zeros(1)}, path)
    with pytest.raises(InvalidArgumentError, match="does not hold recorded routes"):
        Routes.load(path)
    save_file({"ids": torch.zeros(1)}, path, {"format": "moe_router.routes", "version": "2"})
    with pytest.raises(UnsupportedError, match="version '2'"):
        Routes.load(path)
