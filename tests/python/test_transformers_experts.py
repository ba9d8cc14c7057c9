"""The experts implementation `moe_router`, and what `patch` does with it."""

import copy
import logging
import pickle

import pytest
import torch
import transformers
from transformers.integrations import moe

from moe_router.transformers import patch, unpatch
from support import randn
from tiny_models import (
    EXPERTS,
    GATES,
    assert_same_gradients,
    loss_of,
    take_gradients,
    tiny_model,
    token_ids,
    torch_calls,
)

pytestmark = pytest.mark.usefixtures("one_thread", "no_grad")

NAMES = tuple(name.replace("gate", "experts") for name in GATES)


@pytest.fixture
def model():
    return tiny_model("minimax_m2", with_head=True)


def dispatches_by_torch(model):
    """Each of transformers' three implementations calls one of these."""
    return bool(torch_calls(model) & {"histc", "one_hot", "repeat_interleave"})


@pytest.mark.parametrize("implementation", ["auto", "eager", "batched_mm", "grouped_mm"])
def test_patch_takes_the_place_of_transformers_implementations_until_undone(model, implementation):
    model.set_experts_implementation(implementation)
    wanted = model(token_ids()).logits
    with patch(model) as patched:
        assert (patched.experts_taken, patched.experts_left) == (NAMES, {})
        assert not dispatches_by_torch(model)
        torch.testing.assert_close(model(token_ids()).logits, wanted)
    assert dispatches_by_torch(model)
    assert model.get_submodule(NAMES[0]).config is model.config
    assert model.get_experts_implementation() == {"": implementation}
    assert torch.equal(model(token_ids()).logits, wanted)


def test_experts_false_leaves_them_even_after_an_earlier_patch(model):
    patch(model)
    assert patch(model, experts=False).experts_taken == ()
    assert dispatches_by_torch(model)
    with pytest.raises(TypeError, match="wanted True, False or None"):
        patch(model, experts="no")


def test_a_model_that_shares_the_config_stays_as_it_is(model, tmp_path):
    other = type(model)(model.config)
    assert other.config is model.config
    patch(model)
    assert dispatches_by_torch(other)
    assert not dispatches_by_torch(model)
    model.save_pretrained(tmp_path)
    assert "moe_router" not in (tmp_path / "config.json").read_text()


def test_copies_keep_our_experts_and_can_be_unpatched_by_themselves(model):
    patch(model)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not dispatches_by_torch(each)
        unpatch(each)
        assert dispatches_by_torch(each)
    assert not dispatches_by_torch(model)


def test_an_implementation_that_is_set_after_patch_wins(model):
    patch(model)
    model.set_experts_implementation("batched_mm")
    assert "repeat_interleave" in torch_calls(model)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_can_name_the_implementation_without_patch(model, compiled, tmp_path, monkeypatch):
    monkeypatch.setattr("moe_router.transformers._experts._routers", {})
    model.save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="moe_router"
    )
    run = torch.compile(ours, backend="eager", fullgraph=True) if compiled else ours
    torch.testing.assert_close(run(token_ids()).logits, model(token_ids()).logits)
    assert "topk" in torch_calls(ours)
    assert not dispatches_by_torch(ours)


def test_custom_kernels_stay_and_the_log_says_why(model, caplog, monkeypatch):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "own", moe.batched_mm_experts_forward)
    model.set_experts_implementation("own")
    with caplog.at_level(logging.INFO, logger="moe_router.transformers"):
        assert patch(model, experts=True).experts_taken == ()
        assert dispatches_by_torch(model)
        model.set_experts_implementation("eager")
        patch(model)
    left, taken = caplog.messages
    assert (
        "left model.layers.{0,1,2,3}.mlp.experts: it runs the experts implementation 'own'" in left
    )
    assert "model.layers.{0,1,2,3}.mlp.experts for <experts" in taken


def test_quantized_and_replaced_experts_stay(model):
    from transformers.integrations.finegrained_fp8 import FP8Experts

    class Packed(torch.nn.Parameter):
        pass

    blocks = [layer.mlp for layer in model.model.layers]
    blocks[0].experts = FP8Experts(model.config, block_size=(16, 16))
    blocks[1].experts.to(torch.float8_e4m3fn)
    blocks[2].experts.down_proj = Packed(blocks[2].experts.down_proj.data)
    blocks[3].experts.forward = lambda *arguments: None
    patched = patch(model)
    assert (patched.taken, patched.experts_taken) == (GATES, ())
    reasons = [
        "kernels of its own",
        "gate_up_proj is quantized",
        "down_proj is quantized",
        "replaced",
    ]
    for name, reason in zip(NAMES, reasons, strict=True):
        assert reason in patched.experts_left[name]


def test_experts_that_compute_something_else_on_a_trial_token_stay(model):
    model.set_experts_implementation("eager")
    model.get_submodule(NAMES[1])._apply_gate = lambda rows: rows.chunk(2, -1)[0]
    assert patch(model).experts_left == {
        NAMES[1]: "on a trial token its own forward gives another result, or NaN"
    }


def test_experts_that_give_nan_on_the_trial_token_stay(model):
    model.get_submodule(NAMES[1]).down_proj.fill_(torch.nan)
    assert list(patch(model).experts_left) == [NAMES[1]]


@pytest.mark.parametrize("sizes", [{"intermediate_size": 10}, {"hidden_size": 30}])
def test_rows_may_have_any_length_in_training_too(sizes):
    model = tiny_model("minimax_m2", with_head=True, **sizes)

    def gradients(implementation):
        model.set_experts_implementation(implementation)
        with torch.enable_grad():
            loss_of(model).backward()
        return take_gradients(model)

    assert_same_gradients(gradients("moe_router"), gradients("eager"))


def test_experts_that_widen_their_weights_stay_in_16_bits():
    patched = patch(tiny_model("openai_privacy_filter").bfloat16())
    assert {"in f32" in reason for reason in patched.experts_left.values()} == {True}


@pytest.mark.parametrize("model_type", ["minimax_m2", "gpt_oss", "ergo"])
@pytest.mark.parametrize("tokens", [0, 1, 9])
def test_other_ranks_slots_add_nothing_in_either_direction(model_type, tokens):
    """Under expert parallelism transformers marks them with the id E."""
    model = tiny_model(model_type)
    experts = next(each for each in model.modules() if hasattr(each, "is_transposed"))
    ids = torch.randint(EXPERTS + 6, (tokens, 3), generator=torch.Generator().manual_seed(3))
    ids = ids.clamp(max=EXPERTS)
    hidden = randn(tokens, experts.down_proj.shape[2 if experts.is_transposed else 1])

    def run(forward):
        inputs = {"hidden": hidden.clone(), "weights": randn(tokens, 3, seed=1)}
        with torch.enable_grad():
            rows, weights = (each.requires_grad_() for each in inputs.values())
            output = forward(experts, rows, ids, weights)
            output.square().sum().backward()
        return output, take_gradients(experts) | {name: inputs[name].grad for name in inputs}

    experts._is_expert_parallel = True
    output, gradients = run(moe.ALL_EXPERTS_FUNCTIONS["moe_router"])
    assert output.shape == hidden.shape
    if tokens:
        wanted = run(moe.batched_mm_experts_forward)
        torch.testing.assert_close(output, wanted[0])
        assert_same_gradients(gradients, wanted[1])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("dtype", "width", "loops_in_python"),
    [(torch.float32, 12, False), (torch.float16, 16, False), (torch.float16, 12, True)],
)
def test_compiled_inference_takes_torchs_grouped_product_where_rows_are_aligned(
    dtype, width, loops_in_python, backend
):
    model = tiny_model("gpt_oss", intermediate_size=width).to(dtype)
    experts = next(each for each in model.modules() if hasattr(each, "is_transposed"))
    assert experts.down_proj.shape[1] == width
    experts._is_expert_parallel = True
    experts._apply_gate = lambda rows: rows[:, ::2].tanh() * rows[:, 1::2]  # not the contract's
    ids = torch.tensor([[1, 2, EXPERTS], [2, EXPERTS, 0]])
    inputs = randn(2, experts.down_proj.shape[2]).to(dtype), ids, randn(2, 3, seed=1).to(dtype)
    operators = []

    def spy(graph, examples):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend(backend)(graph, examples)

    torch.compiler.reset()
    forward = torch.compile(moe.ALL_EXPERTS_FUNCTIONS["moe_router"], backend=spy, fullgraph=True)
    wanted = moe.batched_mm_experts_forward(experts, *inputs)
    tolerance = 16 * torch.finfo(dtype).eps * wanted.abs().max().item()
    torch.testing.assert_close(forward(experts, *inputs), wanted, rtol=0, atol=tolerance)
    assert any("grouped_mm_fallback" in name for name in operators) == loops_in_python
