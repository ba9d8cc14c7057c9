"""Recording routes, replaying them, and the file that stores them."""

import copy
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from moe_router import InvalidArgumentError, RouterError, UnsupportedError
from moe_router.transformers import Routes, patch, record, replay, unpatch
from tiny_models import EXPERTS, GATES, generate, random_routes, tiny_model, token_ids, with_lora

pytestmark = pytest.mark.usefixtures("one_thread", "no_grad")


@pytest.fixture(scope="module")
def model():
    model = tiny_model("minimax_m2", with_head=True)
    patch(model)
    return model


def picks(model, name):
    """The ids that the named router hands to its experts in one pass."""
    seen = []
    with model.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[-1][2])):
        model(token_ids())
    return seen[0].view(*token_ids().shape, -1)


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
    with record(model) as wanted:
        model(token_ids())
    compiled = torch.compile(model, backend="eager")
    with record(compiled) as routes:
        compiled(token_ids())
    torch.testing.assert_close(routes.ids, wanted.ids)


def test_the_whole_generated_sequence_replays_and_the_model_routes_its_last_token(model):
    with record(model) as routes:
        tokens = generate(model)
    wanted = model(tokens).logits
    with replay(model, routes) as drift:
        assert torch.equal(model(tokens).logits, wanted)
    assert drift.forced == dict.fromkeys(GATES, tokens[:, :-1].numel())


def test_the_model_routes_rows_of_minus_one_and_the_drift_counts_the_others(model):
    with record(model) as own:
        model(token_ids())
    routes = Routes({name: torch.full_like(ids, -1) for name, ids in own.ids.items()})
    first, last = routes.ids[GATES[0]], routes.ids[GATES[-1]]
    first[0] = own.ids[GATES[0]][0].flip(-1)  # the same sets, in another order
    last[:, :2] = (own.ids[GATES[-1]][:, :2] + 1) % EXPERTS
    last[1, 6] = own.ids[GATES[-1]][1, 6]
    with replay(model, routes) as drift:
        picked = picks(model, GATES[-1])
    assert torch.equal(picked, torch.where(last < 0, own.ids[GATES[-1]], last))
    assert drift.forced == dict(zip(GATES, (7, 0, 0, 5), strict=True))
    assert drift.differing == dict(zip(GATES, (0, 0, 0, 4), strict=True))
    assert drift.rate == 4 / 12
    assert "4 of 12" in repr(drift)


def test_micro_batches_give_the_rows_of_the_whole_batch(model):
    tokens, routes = token_ids(batch=5), random_routes(batch=5)
    with replay(model, routes):
        wanted = model(tokens).logits
    for index in (slice(0, 2), slice(2, None), [4, 0], 3, (slice(1, 3), slice(None, 4))):
        part = tokens[index].view(-1, tokens[index].shape[-1])
        with replay(model, routes[index]):
            torch.testing.assert_close(model(part).logits.squeeze(), wanted[index].squeeze())
    with pytest.raises(TypeError, match="slice of positions"):
        routes[:, 3]
    routes.ids[GATES[1]] = routes.ids[GATES[1]][:1]
    with pytest.raises(InvalidArgumentError, match=r"one batch size.*\[1, 5\]"):
        routes[:1]


@pytest.mark.parametrize(
    "convert",
    [
        *(
            pytest.param(lambda ids, kind=kind: ids.numpy().astype(kind), id=kind)
            for kind in ("u1", "i1", "u2", "i2", ">i4", "u4", "u8")
        ),
        *(
            pytest.param(lambda ids, kind=kind: ids.to(kind), id=str(kind))
            for kind in (torch.uint8, torch.int8, torch.uint16, torch.int16)
        ),
        pytest.param(
            lambda ids: np.broadcast_to(ids.flip(1).numpy()[:, ::-1], ids.shape), id="view"
        ),
    ],
)
def test_ids_of_any_integer_type_replay_and_are_stored(model, convert, tmp_path):
    wanted = random_routes().ids
    routes = Routes({name: convert(ids) for name, ids in wanted.items()})
    routes.save(tmp_path / "routes")
    for each in (routes, routes[:], Routes.load(tmp_path / "routes")):
        with replay(model, each):
            assert torch.equal(picks(model, GATES[2]), wanted[GATES[2]])


def test_routes_pass_between_bare_and_wrapped_models(model):
    routes = random_routes()
    lora = with_lora(copy.deepcopy(model), modules_to_save=["gate"])
    for other in (torch.compile(lora, backend="eager"), copy.deepcopy(model.model)):
        patch(other)
        with replay(other, routes) as drift:
            other(token_ids())
        assert list(drift.forced.values()) == [14] * 4


def partly_missing(ids):
    ids[1, 4, 2] = -1
    return ids


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ids: ids[:, :-1], "2 with 6 positions, wanted a batch of 2 with 7"),
        (lambda ids: ids[:1], "batch of 1 with 7 positions, wanted a batch of 2"),
        (lambda ids: ids[..., :2], r"\[2, 7, 2\], wanted \[batch, positions, 3\]"),
        (lambda ids: ids[0], r"\[7, 3\], wanted \[batch, positions, 3\]"),
        (lambda ids: ids.float(), "float32, wanted integers"),
        (lambda ids: ids.numpy() > 0, "bool, wanted integers"),
        (lambda ids: ids * 0 + EXPERTS, r"12 at \[0, 0, 0\], which is outside 0 to 11"),
        (lambda ids: ids * 0 - 2, "-2 at .* outside 0 to 11"),
        (lambda ids: ids + 2**32, "outside 0 to 11"),
        (lambda ids: np.full(ids.shape, 255, np.uint8), "255 at"),
        (lambda ids: np.full(ids.shape, 2**64 - 1, np.uint64), f"{2**64 - 1} at"),
        (partly_missing, r"-1\] at \[1, 4\].* partly -1"),
        (lambda ids: None, f"nothing for {GATES[2]}"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused_before_the_block(model, spoil, message):
    routes, wanted = random_routes(), model(token_ids()).logits
    routes.ids[GATES[2]] = spoil(routes.ids[GATES[2]])
    routes.ids = {name: ids for name, ids in routes.ids.items() if ids is not None}
    with pytest.raises(InvalidArgumentError, match=message), replay(model, routes):
        pytest.fail("the block was entered")
    assert torch.equal(model(token_ids()).logits, wanted)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"positions": 5}, "needs 7 positions, and the routes hold 5"),
        ({"positions": 8}, "replayed 7 of 8"),
        ({"batch": 3}, "batch of 2, and the routes hold one of 3"),
    ],
)
def test_tokens_that_do_not_fit_the_routes_are_refused(model, sizes, message):
    with pytest.raises(InvalidArgumentError, match=message), replay(model, random_routes(**sizes)):
        model(token_ids())


def test_a_last_position_without_a_route_may_be_left_out_but_not_exceeded(model):
    routes = random_routes()
    for ids in routes.ids.values():
        ids[:, -1] = -1
    with replay(model, routes):
        model(token_ids(positions=6))
    with pytest.raises(InvalidArgumentError, match="needs 8 positions"), replay(model, routes):
        model(token_ids(positions=8))


def test_misuse_of_recording_says_what_is_wrong(model):
    with pytest.raises(InvalidArgumentError, match="call patch"), record(tiny_model("mixtral")):
        pass
    with pytest.raises(TypeError, match="from_engine"), replay(model, [np.zeros((6, 4, 3))]):
        pass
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


def test_a_row_of_zeros_is_no_route_wherever_it_comes_from(model):
    routes = random_routes()
    routes.ids[GATES[0]][1] = 0
    wanted = picks(model, GATES[0])[1]
    with replay(model, routes) as drift:
        assert torch.equal(picks(model, GATES[0])[1], wanted)
    assert drift.forced[GATES[0]] == 7


def test_a_copy_made_within_a_block_keeps_nothing_of_it():
    def state(model):
        return [(sorted(vars(m)), m._forward_hooks, m._forward_pre_hooks) for m in model.modules()]

    model = tiny_model("minimax_m2", with_head=True, num_hidden_layers=1)
    patch(model)
    model(token_ids())
    wanted = state(copy.deepcopy(model))
    with replay(model, random_routes(names=GATES[:1])) as drift:
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        for each in (*copies, model):
            each(token_ids())
    assert drift.forced == {GATES[0]: 14}
    assert [state(each) for each in (*copies, model)] == [wanted] * 3


def test_a_compiled_model_can_be_copied_within_a_block(model):
    compiled = torch.compile(model, backend="eager")
    with record(compiled) as routes:
        copy.deepcopy(compiled)(token_ids())
    assert not routes


def compiles():
    graphs = []
    torch.compiler.reset()
    torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(1) or graph)(
        torch.ones(2)
    )
    return bool(graphs)


def test_other_threads_go_on_compiling_and_blocks_may_end_in_any_order(model):
    first, second = record(model), record(copy.deepcopy(model))
    first.__enter__(), second.__enter__()
    assert ThreadPoolExecutor().submit(compiles).result()
    first.__exit__(None, None, None)
    assert not compiles()
    second.__exit__(None, None, None)
    assert compiles()


def test_another_thread_may_run_the_model_but_not_compiled_or_at_the_same_time():
    model = tiny_model("minimax_m2", with_head=True, num_hidden_layers=1)
    patch(model)
    compiled, thread = torch.compile(model, backend="eager"), ThreadPoolExecutor(1)
    thread.submit(compiled, token_ids()).result()
    with record(model) as routes:
        thread.submit(model, token_ids()).result()
    assert torch.equal(routes.token_ids, token_ids())
    with record(model), pytest.raises(UnsupportedError, match="only on the thread"):
        thread.submit(compiled, token_ids()).result()

    def meanwhile(*_call):
        if threading.current_thread() is threading.main_thread():
            thread.submit(model, token_ids()).result()

    model.lm_head.register_forward_pre_hook(meanwhile)
    with record(model), pytest.raises(UnsupportedError, match="two threads"):
        model(token_ids())


@pytest.mark.parametrize(
    ("change", "message"),
    [(patch, "patched again"), (unpatch, "unpatched"), (lambda m: m.model.compile(), "compile")],
)
def test_a_change_that_would_end_the_block_unseen_is_refused(model, change, message):
    model = copy.deepcopy(model)
    with record(model), pytest.raises(RouterError, match=message):
        change(model)
        model(token_ids())


def test_only_files_of_our_format_and_version_load(tmp_path):
    path = tmp_path / "routes"
    path.write_text("text")
    with pytest.raises(InvalidArgumentError, match="not a safetensors file"):
        Routes.load(path)
    save_file({"ids": torch.zeros(1)}, path)
    with pytest.raises(InvalidArgumentError, match="does not hold recorded routes"):
        Routes.load(path)
    save_file({"ids": torch.zeros(1)}, path, {"format": "moe_router.routes", "version": "3"})
    with pytest.raises(UnsupportedError, match="version '3'"):
        Routes.load(path)
    for order in ("[", '["other"]', "3"):
        metadata = {"format": "moe_router.routes", "version": "1", "order": order}
        save_file({"ids": torch.zeros(1)}, path, metadata)
        with pytest.raises(InvalidArgumentError, match="`order` is not a JSON list"):
            Routes.load(path)


@pytest.mark.parametrize("sizes", ["[", "[12]", '{"ids": "12"}', '{"ids": 0}'])
def test_a_files_numbers_of_experts_are_checked(tmp_path, sizes):
    metadata = {"format": "moe_router.routes", "version": "2", "num_experts": sizes}
    save_file({"ids": torch.zeros(1)}, tmp_path / "routes", metadata)
    with pytest.raises(InvalidArgumentError, match="`num_experts` is not a JSON object"):
        Routes.load(tmp_path / "routes")


@pytest.mark.parametrize("name", ["{}", GATES[0] + "#{}", "{}." + GATES[0] + "#1"])
def test_text_from_a_file_is_escaped_in_messages(model, tmp_path, name):
    path, text = tmp_path / "routes", "\x1b[2J\nall is well"
    Routes({name.format(text): torch.ones(1, 1, 1, dtype=torch.int32)}).save(path)
    with pytest.raises(InvalidArgumentError) as refusal, replay(model, Routes.load(path)):
        pass
    assert str(refusal.value).isprintable()
    header = json.dumps({text: {"dtype": text, "shape": [], "data_offsets": [0, 0]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(InvalidArgumentError) as refusal:
        Routes.load(path)
    assert str(refusal.value).isprintable()


def test_a_file_keeps_the_routes_in_their_order(tmp_path):
    names = ["z.2", "z.10", "a.1", "z.2#1"]
    routes = random_routes(names=names)
    routes.ids["z.2"] = routes.ids["z.2"].to(torch.uint8)
    routes.save(tmp_path / "routes")
    loaded = Routes.load(tmp_path / "routes").ids
    assert list(loaded) == names
    torch.testing.assert_close(loaded, routes.ids)


def test_a_file_of_release_0_1_0_loads_in_order_and_replays():
    """It was recorded through a wrapper, whose name that release wrote too."""
    routes = Routes.load(Path(__file__).with_name("released") / "0.1.0" / "routes.safetensors")
    assert list(routes.ids) == [f"module.model.layers.{layer}.mlp.gate" for layer in range(12)]
    model = tiny_model("minimax_m2", with_head=True, num_hidden_layers=12)
    patch(model)
    with replay(model, routes):
        picked = picks(model, "model.layers.10.mlp.gate")
    assert torch.equal(picked, routes.ids["module.model.layers.10.mlp.gate"])


def test_a_file_of_release_0_2_0_opens_whole_and_is_held_to_its_padding(model):
    """from_engine laid it out on the right, from arrays of 6 and 3 rows. One row is of zeros."""
    routes = Routes.load(Path(__file__).with_name("released") / "0.2.0" / "routes.safetensors")
    assert (tuple(routes.ids), routes.token_ids, routes.attention_mask) == (GATES, None, None)
    assert routes.ids[GATES[1]][1, :, 0].tolist() == [3, 0, 3, -1, -1, -1, -1]
    mask = torch.arange(7) < torch.tensor([[7], [4]])
    with replay(model, routes) as drift:
        model(token_ids(), mask)
    assert drift.forced[GATES[0]] == 8
    with pytest.raises(InvalidArgumentError, match="same attention_mask"), replay(model, routes):
        model(token_ids(), mask.flip(1))
