"""Replay under gradient checkpointing: the gradients must be those of a model without it."""

import contextlib
import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router._torch import private
from moe_router.transformers import Routes, _recompute, patch, record, replay, unpatch
from tiny_models import (
    EXPERTS,
    GATES,
    TOP_K,
    assert_same_gradients,
    loss_of,
    random_routes,
    take_gradients,
    tiny_model,
    token_ids,
)

pytestmark = pytest.mark.usefixtures("one_thread")


def by_transformers(model, reentrant):
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return functools.partial(loss_of, model)


def by_wrappers(model, reentrant):
    kinds = wrappers.CheckpointImpl
    for layer in model.model.layers:
        kind = kinds.REENTRANT if reentrant else kinds.NO_REENTRANT
        layer.mlp = wrappers.checkpoint_wrapper(layer.mlp, kind)
    return functools.partial(loss_of, model)


def around_everything(model, reentrant):
    one = torch.ones((), requires_grad=True)
    return lambda: checkpoint(lambda one: one * loss_of(model), one, use_reentrant=reentrant)


def offloaded(function):
    def run(*args, **kwargs):
        with torch.autograd.graph.save_on_cpu():
            return function(*args, **kwargs)

    return run


def plain(model):
    return functools.partial(loss_of, model)


def backward_inside(model, forward):
    with replay(model, random_routes()):
        forward().backward()


def backward_after(model, forward):
    with replay(model, random_routes()):
        loss = forward()
    loss.backward()


def backward_twice(model, forward):
    with replay(model, random_routes()):
        loss = forward()
        loss.backward(retain_graph=True)
    loss.backward()


def micro_batches_in_any_order(model, forward):
    """Equal tokens on other routes, and passes that replay nothing before, between and after."""
    losses = []
    for seed in (None, 1, 2, None, 3, None):
        with contextlib.nullcontext() if seed is None else replay(model, random_routes(seed)):
            losses.append(forward() * (1 + len(losses)))
    losses[2].backward()
    (losses[1] + losses[3] + losses[4]).backward()
    with replay(model, random_routes(4)):
        (losses[0] + losses[5] + forward()).backward()


def patched_again_before_backward(model, forward):
    with replay(model, random_routes()):
        loss = forward()
    patch(model)
    loss.backward()


def recorded(model, forward):
    with record(model):
        loss = forward()
    loss.backward()


def two_passes_in_one_block(model, forward):
    with replay(model, random_routes(positions=14)):
        first, second = forward(), forward()
    first.backward()
    (2 * second).backward()


@pytest.fixture(scope="module")
def pristine():
    model = tiny_model("minimax_m2", with_head=True).train()
    patch(model)
    return model


@pytest.fixture
def model(pristine):
    return copy.deepcopy(pristine)


def gradients(model, step, forward):
    step(model, forward)
    found = take_gradients(model)
    return {name.replace("._checkpoint_wrapped_module", ""): found[name] for name in found}


@pytest.mark.filterwarnings("ignore:Please specify CheckpointImpl")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("checkpointed", [by_transformers, by_wrappers, around_everything])
@pytest.mark.parametrize(
    "step",
    [
        backward_inside,
        backward_after,
        backward_twice,
        micro_batches_in_any_order,
        two_passes_in_one_block,
        patched_again_before_backward,
    ],
)
def test_a_recomputation_uses_its_forward_passs_experts(model, step, checkpointed, reentrant):
    wanted = gradients(model, step, plain(model))
    assert_same_gradients(gradients(model, step, checkpointed(model, reentrant)), wanted, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("checkpointed", [by_transformers, around_everything])
def test_each_visit_of_a_looped_layer_is_recomputed_with_its_own_experts(checkpointed, reentrant):
    model = tiny_model("inkling2_loop", with_head=True).train()
    patch(model)
    with torch.no_grad(), record(model) as routes:
        loss_of(model)
    assert any("#" in name for name in routes.ids)

    def step(model, forward):
        with replay(model, random_routes(names=list(routes.ids))):
            loss = forward()
        loss.backward()

    wanted = gradients(model, step, plain(model))
    assert_same_gradients(gradients(model, step, checkpointed(model, reentrant)), wanted, 1e-5)


@pytest.fixture
def compiled_calls(model):
    """Compiles each MoE block by itself, inside its layer's checkpoint, and counts their calls."""
    calls = []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *arguments: calls.append(None) or compiled(*arguments)

    torch.compiler.reset()
    for layer in model.model.layers:
        layer.mlp.compile(backend=backend, fullgraph=True)
    return calls


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("step", [backward_after, recorded])
def test_compiled_code_inside_a_checkpoint_is_recomputed_eagerly(
    model, compiled_calls, step, reentrant
):
    wanted = gradients(model, step, plain(model))
    assert_same_gradients(gradients(model, step, by_transformers(model, reentrant)), wanted, 1e-5)
    assert not compiled_calls


def test_compiled_code_runs_again_after_a_backward_even_if_that_failed(model, compiled_calls):
    forward = by_transformers(model, reentrant=False)
    backward_after(model, forward)
    with (
        model.model.embed_tokens.weight.register_hook(lambda gradient: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        backward_after(model, forward)
    with torch.no_grad():
        forward()
    assert len(compiled_calls) == len(GATES)


@pytest.mark.parametrize("step", [backward_after, recorded])
def test_a_selective_checkpoint_may_keep_the_routers_results(model, step):
    wanted = gradients(model, step, plain(model))
    kept = [torch.ops.moe_router.call.default, torch.ops.aten._to_copy.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_same_gradients(gradients(model, step, plain(model)), wanted, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_after_unpatching_is_refused(model, reentrant):
    with replay(model, random_routes()):
        loss = by_transformers(model, reentrant)()
    unpatch(model)
    with pytest.raises(InvalidArgumentError, match="unpatched before backward"):
        loss.backward()


def test_passes_of_several_threads_are_told_apart(model):
    def replayed(seed):
        with replay(model, random_routes(seed)):
            return (1 + seed) * loss_of(model)

    sum(map(replayed, range(3))).backward()
    wanted = take_gradients(model)
    by_transformers(model, reentrant=False)
    sum(ThreadPoolExecutor().submit(replayed, seed).result() for seed in range(3)).backward()
    assert_same_gradients(take_gradients(model), wanted, 1e-5)


def test_a_gradient_that_starts_at_a_routers_logits_is_recomputed_too(model):
    """Eager experts save tensors whose shapes depend on the ids, so wrong ids would show."""
    patch(model, experts=False)
    model.set_experts_implementation("eager")

    def forward():
        return model(token_ids(), output_router_logits=True, use_cache=False).aux_loss

    wanted = gradients(model, two_passes_in_one_block, forward)
    by_transformers(model, reentrant=False)
    assert_same_gradients(gradients(model, two_passes_in_one_block, forward), wanted, 1e-5)


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints_are_followed(model, inner, outer):
    wanted = gradients(model, backward_after, plain(model))
    by_transformers(model, inner)
    assert_same_gradients(gradients(model, backward_after, around_everything(model, outer)), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_offloading_inside_and_around_a_checkpoint_hides_nothing(model, reentrant):
    wanted = gradients(model, micro_batches_in_any_order, plain(model))
    for layer in model.model.layers:
        layer.mlp.forward = offloaded(layer.mlp.forward)
    forward = offloaded(by_transformers(model, reentrant))
    assert_same_gradients(gradients(model, micro_batches_in_any_order, forward), wanted, 1e-5)


def test_torchs_composable_checkpoint_is_followed(model):
    wanted = gradients(model, backward_after, plain(model))
    for layer in model.model.layers:
        composable_checkpoint(layer.mlp)
    assert_same_gradients(gradients(model, backward_after, plain(model)), wanted, 1e-5)


def test_a_torch_that_does_not_show_its_hooks_is_followed(model, monkeypatch):
    monkeypatch.setattr(private, "top_saved_tensors_hooks", None)
    wanted = gradients(model, micro_batches_in_any_order, plain(model))
    found = gradients(model, micro_batches_in_any_order, by_transformers(model, reentrant=False))
    assert_same_gradients(found, wanted, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_any_number_of_blocks_may_wait_for_one_backward(reentrant):
    model = tiny_model("minimax_m2", with_head=True, num_hidden_layers=1).train()
    patch(model)
    forward, losses = around_everything(model, reentrant), []
    for _ in range(70):
        with replay(model, Routes({GATES[0]: torch.arange(TOP_K).repeat(2, 7, 1)})):
            losses.append(forward())
    sum(losses).backward()
    trained = model.model.layers[0].mlp.experts.down_proj.grad.flatten(1).any(1)
    assert trained.nonzero().flatten().tolist() == list(range(TOP_K))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_model_inside_a_checkpoint_is_recomputed_eagerly(model, reentrant):
    wanted = gradients(model, backward_after, plain(model))
    compiled = torch.compile(model, backend=lambda *_: pytest.fail("it was compiled"))
    found = gradients(model, backward_after, around_everything(compiled, reentrant))
    assert_same_gradients(found, wanted, 1e-5)


class OwnCheckpoint(torch.autograd.Function):
    """As DeepSpeed and Megatron have one."""

    @staticmethod
    def forward(context, function, one):
        context.function = function
        return one * function()

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.function().backward(gradient)
        return None, None


class OwnCheckpointWithoutContext(OwnCheckpoint):
    @staticmethod
    def forward(function, one):
        return one * function()

    @staticmethod
    def setup_context(context, inputs, output):
        context.function = inputs[0]


def by_own_hooks(function):
    saved, again = [], []

    def unpack(at):
        if not again:
            with torch.enable_grad(), saved_tensors_hooks(again.append, lambda _: None):
                function()
        return again[at].detach()

    with saved_tensors_hooks(lambda _: saved.append(None) or len(saved) - 1, unpack):
        return function()


def test_other_kinds_of_checkpoint_are_followed_or_refused(model):
    one, forward = torch.ones((), requires_grad=True), plain(model)
    wanted = gradients(model, backward_after, forward)
    found = gradients(model, backward_after, lambda: OwnCheckpoint.apply(forward, one))
    assert_same_gradients(found, wanted, 1e-5)
    with pytest.raises(UnsupportedError, match="takes no ctx"):
        backward_after(model, lambda: OwnCheckpointWithoutContext.apply(forward, one))
    for step in (backward_after, backward_inside):
        with pytest.raises(UnsupportedError, match="saved-tensor hooks"):
            step(model, lambda: by_own_hooks(forward))
    by_own_hooks(forward).backward()


def test_a_recomputation_on_other_tokens_is_refused(model):
    batches = iter([token_ids(), token_ids(positions=5)])
    one = torch.ones((), requires_grad=True)
    with pytest.raises(UnsupportedError, match="on 10 tokens, where its forward pass had 14"):
        backward_after(
            model, lambda: OwnCheckpoint.apply(lambda: loss_of(model, next(batches)), one)
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_block_inside_a_checkpoint_replays_again(model, reentrant):
    wanted = gradients(model, backward_after, plain(model))

    def forward(one):
        with replay(model, random_routes()):
            return one * loss_of(model)

    checkpoint(forward, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert_same_gradients(take_gradients(model), wanted, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_neither_record_nor_the_drift_counts_a_recomputation(model, reentrant):
    with torch.no_grad(), record(model) as wanted:
        loss_of(model)
    forward = by_transformers(model, reentrant)
    with record(model) as routes:
        forward().backward()
    torch.testing.assert_close(routes.ids, wanted.ids)
    routes.ids[GATES[3]] = (routes.ids[GATES[3]] + 1) % EXPERTS
    with replay(model, routes) as drift:
        forward().backward()
    assert drift.forced == dict.fromkeys(GATES, 14)
    assert list(drift.differing.values()) == [0, 0, 0, 14]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("checkpointed", [by_transformers, around_everything])
def test_the_forced_ids_go_with_their_graph_and_hold_no_model(pristine, checkpointed, reentrant):
    model = copy.deepcopy(pristine)
    forward, router = checkpointed(model, reentrant), weakref.ref(model.model.layers[0].mlp.gate)
    with replay(model, random_routes()):
        loss = forward()
    loss.backward(retain_graph=True)
    picks = weakref.WeakSet(each for each in gc.get_objects() if type(each) is _recompute._Picks)
    assert picks
    del loss, forward, model
    gc.collect()
    assert not picks
    assert router() is None
