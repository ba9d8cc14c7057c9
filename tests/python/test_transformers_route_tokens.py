"""Routes know their tokens and their padding, and travel with a batch."""

import numpy as np
import peft
import pytest
import torch
from torch.nn.functional import pad

from moe_router import InvalidArgumentError
from moe_router.transformers import Routes, patch, record, replay
from tiny_models import EXPERTS, GATES, random_routes, tiny_model, token_ids, with_lora

pytestmark = pytest.mark.usefixtures("one_thread", "no_grad")

MASK = torch.arange(7) >= torch.tensor([[0], [3], [1], [0]])
TOKENS = token_ids(batch=4) * MASK
ENDS = list(range(2, 10))


@pytest.fixture(scope="module")
def model():
    model = tiny_model("minimax_m2", with_head=True)
    patch(model)
    return model


@pytest.fixture(scope="module")
def routes(model):
    with torch.no_grad(), record(model) as routes:
        model(TOKENS, MASK)
    return routes


def assert_same_routes(found, wanted):
    assert list(found.ids) == list(wanted.ids)
    torch.testing.assert_close(vars(found), vars(wanted), check_dtype=False)


def test_record_keeps_the_tokens_and_gives_padding_no_route(routes):
    assert torch.equal(routes.token_ids, TOKENS)
    assert torch.equal(routes.attention_mask, MASK)
    assert all(torch.equal(ids[..., 0] >= 0, MASK) for ids in routes.ids.values())
    assert routes.num_experts == dict.fromkeys(GATES, EXPERTS)


def with_extra_first_token(tensor):
    return torch.cat([torch.ones_like(tensor[:, :1]), tensor], 1)


@pytest.mark.parametrize(
    ("tokens", "mask", "message"),
    [
        (TOKENS[[3, 1, 2, 0]], MASK, "position 0 of sequence 0 holds token"),
        (with_extra_first_token(TOKENS), with_extra_first_token(MASK), "holds token 1,"),
        (TOKENS.flip(1), MASK.flip(1), "holds token"),
        (TOKENS, None, "position 0 of sequence 1 is padding in the routes"),
        (TOKENS[:2], MASK[:2], "batch of 2, and the routes hold one of 4"),
    ],
    ids=["shuffled", "extra BOS", "padded on the right", "no mask", "fewer"],
)
def test_other_tokens_are_refused(model, routes, tokens, mask, message, tmp_path):
    routes.save(tmp_path / "routes")
    travelled = Routes.from_tensor(model, routes.to_tensor()), Routes.load(tmp_path / "routes")
    for each in (routes, routes[:], *travelled):
        with pytest.raises(InvalidArgumentError, match=message), replay(model, each):
            model(input_ids=tokens, attention_mask=mask)


def test_masked_tokens_may_differ_and_embeddings_are_held_to_the_mask(model, routes):
    embeddings = model.model.embed_tokens(TOKENS)
    with replay(model, routes) as drift:
        model(TOKENS.where(MASK, 9), MASK)
    assert (drift.rate, drift.forced[GATES[0]]) == (0, MASK.sum())
    with replay(model, routes):
        model(inputs_embeds=embeddings, attention_mask=MASK)
    with pytest.raises(InvalidArgumentError, match="follows padding"), replay(model, routes):
        model(inputs_embeds=embeddings, attention_mask=MASK & (torch.arange(7) > 1))


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "minimax_m2"])
def test_the_tokens_are_seen_through_multimodal_models_and_wrappers(model_type):
    model = tiny_model(model_type, with_head=model_type != "minimax_m2")
    patch(model := with_lora(model))
    with record(model) as routes:
        model(TOKENS, attention_mask=MASK)
    assert torch.equal(routes.token_ids, TOKENS)
    assert torch.equal(routes.attention_mask, MASK)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_4d_mask_shows_its_padding(model, dtype):
    attends = torch.ones(7, 7).tril().bool() & MASK[:, None, None]
    mask = attends if dtype is torch.bool else ~attends * torch.finfo(dtype).min
    with record(model) as routes:
        model(TOKENS, mask)
    assert torch.equal(routes.attention_mask, MASK)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_before_the_prompt_and_after_the_end_is_no_route_and_no_drift(model, cache):
    def generated():
        torch.manual_seed(0)
        options = {"eos_token_id": ENDS, "cache_implementation": cache, "do_sample": True}
        return model.generate(TOKENS, attention_mask=MASK, max_new_tokens=12, **options)

    with record(model) as routes:
        tokens = generated()
    is_end = torch.isin(tokens[:, 7:], torch.tensor(ENDS))
    mask = torch.cat([MASK, is_end.cumsum(1) == is_end], 1)
    assert not mask[:, -2].all()
    assert torch.equal(routes.attention_mask, mask[:, :-1])
    prompt_mask = torch.cat([MASK, torch.ones_like(is_end)], 1)
    for given in (mask, prompt_mask):
        for rows in (slice(None), [int(mask[:, 7:].sum(1).argmin())]):
            with replay(model, routes[rows]) as drift:
                model(tokens[rows], given[rows])
            assert (drift.rate, drift.forced[GATES[0]]) == (0, mask[rows, :-1].sum())
    with replay(model, routes) as drift:
        assert torch.equal(generated(), tokens)
    assert drift.forced[GATES[0]] == mask[:, :-1].sum()


def test_bare_ids_are_forced_as_given_but_padding_is_no_drift(model):
    with replay(model, random_routes(batch=4)) as drift:
        model(TOKENS, MASK)
    assert drift.forced == dict.fromkeys(GATES, MASK.sum())
    assert drift.differing[GATES[0]] <= MASK.sum()


@pytest.mark.parametrize("pads", [1, 3])
def test_bare_ids_of_generate_are_refused_on_the_other_side_of_padding(model, pads):
    mask = torch.arange(8) >= torch.tensor([[0], [pads]])
    with record(model) as routes:
        tokens = model.generate(token_ids(), attention_mask=mask[:, :7], max_new_tokens=1)
    with replay(model, Routes(routes.ids)) as drift:
        model(tokens, mask)
    assert drift.rate == 0
    tokens[1] = tokens[1].roll(-pads)
    with (
        pytest.raises(InvalidArgumentError, match=r"sequence 1 .* same attention_mask"),
        replay(model, Routes(routes.ids)),
    ):
        model(tokens, mask.flip(1))


def test_the_padded_routes_of_generate_take_its_last_token_and_no_further(model):
    with record(model) as routes:
        tokens = model.generate(TOKENS, attention_mask=MASK, max_new_tokens=1)
    padded = Routes.from_tensor(model, pad(routes.to_tensor(), (0, 0, 0, 3), value=-1))
    tokens, mask = pad(tokens, (0, 2)), pad(MASK, (0, 3))
    mask[:, 7] = True
    with replay(model, padded) as drift:
        model(tokens, mask)
    assert (drift.rate, drift.forced[GATES[0]]) == (0, MASK.sum())
    mask[:, 8] = True
    with pytest.raises(InvalidArgumentError, match="position 8 of"), replay(model, padded):
        model(tokens, mask)


def test_the_tokens_are_seen_behind_a_soft_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    patch(model := peft.get_peft_model(tiny_model("minimax_m2", with_head=True), config))
    with record(model) as routes:
        model(TOKENS)
    assert torch.equal(routes.token_ids[:, 2:], TOKENS)
    with replay(model, routes):
        model(TOKENS)
    with pytest.raises(InvalidArgumentError, match="holds token"), replay(model, routes):
        model(TOKENS.flip(0))


def test_a_tensor_that_mixes_in_bare_ids_is_refused(model, routes):
    with pytest.raises(InvalidArgumentError, match="mixes routes"):
        Routes.from_tensor(model, torch.cat([routes.to_tensor(), Routes(routes.ids).to_tensor()]))


@pytest.mark.parametrize("order", [slice(None, None, -1), np.arange(4)[::-1]])
def test_routes_can_be_reversed(routes, order):
    assert torch.equal(routes[order].token_ids, TOKENS.flip(0))


def test_a_beam_search_replays_only_as_itself(model):
    def search():
        beams = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 3}
        return model.generate(TOKENS[:1], attention_mask=MASK[:1], **beams)

    with record(model) as routes:
        tokens = search()
    with replay(model, routes):
        assert torch.equal(search(), tokens)
    with pytest.raises(InvalidArgumentError, match="beam search"), replay(model, routes):
        model(tokens)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_a_permutation_shuffles_routes_with_their_tokens(model, routes, form):
    order = [2, 0, 3, 1]
    assert (len(routes), len(routes[1:]), len(routes[2]), len(Routes())) == (4, 3, 1, 0)
    assert len(list(routes)) == 4
    with replay(model, routes[form(order)]) as drift:
        model(TOKENS[order], MASK[order])
    assert drift.rate == 0


@pytest.mark.parametrize("model_type", ["minimax_m2", "jetmoe", "inkling2_loop", "hunyuan_v1_moe"])
def test_one_tensor_holds_all_and_may_be_padded_and_shuffled(model_type):
    model = tiny_model(model_type, with_head=True)
    patch(model)
    with record(model) as routes:
        model(TOKENS, attention_mask=MASK)
    tensor = pad(routes.to_tensor(), (0, 0, 2, 0), value=-1).flip(0)
    found, wanted = Routes.from_tensor(model, tensor), routes[[3, 2, 1, 0]]
    torch.testing.assert_close(vars(found[:, 2:]), vars(wanted))
    assert not found.attention_mask[:, :2].any()
    assert Routes.from_tensor(model, Routes(routes.ids).to_tensor()).attention_mask is None
    with pytest.raises(InvalidArgumentError, match=r"wanted \[batch, positions, \d+\]"):
        Routes.from_tensor(model, tensor[..., 1:])


def test_a_file_holds_all_and_marks_padding_in_the_ids(routes, tmp_path):
    routes.save(tmp_path / "routes")
    assert_same_routes(Routes.load(tmp_path / "routes"), routes)
    by_hand = Routes({"gate": np.ones((4, 7, 2), np.uint8)}, attention_mask=MASK.numpy())
    by_hand.save(tmp_path / "routes")
    assert torch.equal(Routes.load(tmp_path / "routes").ids["gate"][..., 0] >= 0, MASK)


def test_tokens_of_another_shape_than_their_mask_are_refused(model, routes):
    with (
        pytest.raises(InvalidArgumentError, match=r"\[\[4, 7\], \[4, 6\]\]"),
        replay(model, Routes(routes.ids, TOKENS, MASK[:, 1:])),
    ):
        pass
