"""Routes in the form in which SGLang and vLLM return them. tests/engines has the real SGLang's."""

import base64
import io

import numpy as np
import pytest
import torch

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router.transformers import Routes, patch, record, replay
from tiny_models import EXPERTS, GATES, LAYERS, TOP_K, described, tiny_model, token_ids, with_lora

pytestmark = pytest.mark.usefixtures("one_thread", "no_grad")

LENGTHS = (5, 9, 1, 7)
SEQUENCES = [row[:length] for row, length in zip(token_ids(4, 9), LENGTHS, strict=True)]


@pytest.fixture(scope="module")
def model():
    """Its first layer is dense."""
    model = tiny_model("deepseek_v3", with_head=True, first_k_dense_replace=1)
    patch(model)
    return model


def engine_array(rows, layers=LAYERS):
    draws = np.random.default_rng(rows).random((rows, layers, EXPERTS))
    return draws.argsort()[..., :TOP_K].astype(np.uint8)


ARRAYS = [engine_array(length - 1) for length in LENGTHS]


@pytest.fixture(scope="module")
def alone(model):
    """The logits of each sequence by itself, on routes that are laid out by hand."""
    logits = []
    for tokens, array in zip(SEQUENCES, ARRAYS, strict=True):
        rows = np.concatenate([array, np.full((1, LAYERS, TOP_K), -1)])
        routes = Routes({GATES[layer]: rows[None, :, layer] for layer in (1, 2, 3)})
        with torch.no_grad(), replay(model, routes):
            logits.append(model(tokens[None]).logits[0])
    return torch.cat(logits)


def padded(before):
    """Tokens and their mask, with `before(length)` pads ahead of each sequence."""
    starts = torch.tensor([[before(length)] for length in LENGTHS])
    positions = torch.arange(11) - starts
    mask = (positions >= 0) & (positions < torch.tensor(LENGTHS)[:, None])
    return torch.zeros_like(positions).masked_scatter(mask, torch.cat(SEQUENCES)), mask


@pytest.mark.parametrize(
    "before", [lambda n: 0, lambda n: 11 - n, lambda n: n % 3], ids=["right", "left", "both"]
)
def test_padded_sequences_get_the_logits_that_each_has_alone(model, alone, before):
    tokens, mask = padded(before)
    routes = Routes.from_engine(model, ARRAYS, mask.long())
    assert list(routes.ids) == list(GATES[1:])
    assert (routes.ids[GATES[2]][~mask] == -1).all()
    with replay(model, routes) as drift:
        logits = model(
            tokens, attention_mask=mask, position_ids=mask.cumsum(1) - mask.long()
        ).logits
    torch.testing.assert_close(logits[mask], alone)
    assert set(drift.forced.values()) == {sum(LENGTHS) - len(LENGTHS)}
    assert drift.rate > 0.9


def test_without_a_mask_they_are_padded_on_the_right(model):
    wanted = Routes.from_engine(model, ARRAYS, padded(lambda n: 0)[1][:, :9].numpy())
    torch.testing.assert_close(Routes.from_engine(model, ARRAYS).ids, wanted.ids)


@pytest.mark.parametrize("mask", [None, padded(lambda n: n % 3)[1]], ids=["no mask", "mask"])
def test_packed_sequences_get_the_logits_that_each_has_alone(model, alone, mask):
    positions = torch.cat([torch.arange(length) for length in LENGTHS])
    with replay(model, Routes.from_engine(model, ARRAYS, mask, packed=True)):
        output = model(torch.cat(SEQUENCES)[None], position_ids=positions[None], use_cache=False)
    torch.testing.assert_close(output.logits[0], alone)


def test_an_array_may_hold_the_last_position_too_and_rows_of_minus_one(model):
    array = engine_array(5).astype(np.int16)
    array[:2] = -1
    array[:, 0] = 77  # the dense layer's
    ids = Routes.from_engine(model, [array], [[0, 1, 1, 0, 1, 1, 1]]).ids[GATES[3]][0]
    assert ids.tolist() == [[-1] * TOP_K] * 4 + array[2:, 3].tolist()


def as_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array.astype(np.uint16),
        lambda array: torch.from_numpy(array).to(torch.uint16),
        lambda array: array.tolist(),
        lambda array: np.frombuffer(array.astype(np.int32).data, np.int32).reshape(array.shape),
        lambda array: base64.b64encode(array.astype(np.int32).tobytes()).decode(),
        as_npy,
    ],
    ids=["uint16", "torch", "lists", "read-only", "SGLang's base64", "vLLM's base64"],
)
@pytest.mark.filterwarnings("error")
def test_every_form_that_an_engine_sends_gives_the_same_routes(model, convert):
    wanted = Routes.from_engine(model, ARRAYS[:2]).ids
    torch.testing.assert_close(Routes.from_engine(model, map(convert, ARRAYS[:2])).ids, wanted)


def test_the_model_may_be_wrapped_or_not_yet_patched(model):
    other = torch.compile(with_lora(tiny_model("minimax_m2", with_head=True)))
    assert tuple(Routes.from_engine(other, ARRAYS).ids) == GATES


def changed(array, index, value):
    array = array.astype(np.int32)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "mask", "message"),
    [
        ([engine_array(4), engine_array(3)], np.ones((2, 5)), r"\[1\] has 3 rows, wanted 4 or 5"),
        ([engine_array(6)], np.ones((1, 5)), "has 6 rows, wanted 4 or 5"),
        ([engine_array(4)], np.ones((2, 5)), r"shape \[2, 5\], wanted \[1, positions\]"),
        ([engine_array(4)], [[1, 1, 2, 2, 2]], "holds 2, wanted only 0 and 1"),
        ([engine_array(4, layers=3)], None, r"\[4, 3, 3\], wanted \[tokens, 4, 3\].*dense"),
        ([engine_array(4)[..., :2]], None, r"\[4, 4, 2\], wanted \[tokens, 4, 3\]"),
        (engine_array(4), None, r"\[4, 3\], wanted \[tokens, 4, 3\]"),
        ([engine_array(4) * 1.0], None, "float64, wanted integers"),
        ([None], None, r"arrays\[0\] are object, wanted integers"),
        ([changed(engine_array(4), (2, 1, 0), 12)], None, r"12 at \[2, 1, 0\].*outside 0 to 11"),
        ([changed(engine_array(4), (2, 1, 0), -1)], None, "partly -1"),
        (["AAAA"], None, r"no base64 .* \[tokens, 4, 3\]"),
        ([], None, "empty"),
        ([engine_array(4) * 0], None, "captured no routes"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(model, arrays, mask, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Routes.from_engine(model, arrays, mask)


def test_rows_that_the_engine_did_not_capture_are_left_to_the_model(caplog):
    model = tiny_model("deepseek_v4", with_head=True, num_hidden_layers=5)
    assert described(model.config, 0)[1]["hash_layers"] == [0, 1, 2]
    array = engine_array(4, layers=5)
    array[:, :4] = array[2] = 0
    routes = Routes.from_engine(model, [array])
    routed = [(ids[0, :, 0] >= 0).tolist() for ids in routes.ids.values()]
    assert routed == [[False] * 5] * 4 + [[True, True, False, True, False]]
    assert caplog.messages == [
        f"the engine captured nothing for {[GATES[3]]}: the model routes there"
    ]


def test_with_one_expert_a_token_only_a_whole_row_of_zeros_is_uncaptured():
    model = tiny_model("mixtral", num_experts_per_tok=1)
    array = np.array([[0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 5, 0]])[..., None]
    ids = torch.cat(list(Routes.from_engine(model, [array]).ids.values()), 2)[0]
    assert ids.tolist() == [[0, 1, 0, 2], [-1] * 4, [3, 0, 5, 0], [-1] * 4]


def bare_base64(array, dtype):
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


@pytest.mark.parametrize("dtype", ["u1", "<u2", "<i4"])
def test_the_sequences_length_tells_the_width_of_bare_ids(model, dtype):
    texts = [bare_base64(array, dtype) for array in ARRAYS]
    wanted = Routes.from_engine(model, ARRAYS).ids
    torch.testing.assert_close(Routes.from_engine(model, texts, token_ids=SEQUENCES).ids, wanted)


def test_bare_ids_of_unclear_width_are_refused(model):
    with pytest.raises(InvalidArgumentError, match=r"uint8 .* attention_mask or token_ids"):
        Routes.from_engine(model, [bare_base64(engine_array(8), "u1")])
    with pytest.raises(InvalidArgumentError, match="has 2 rows, wanted 8 or 9"):
        Routes.from_engine(model, [bare_base64(engine_array(2), "<i4")], np.ones((1, 9)))


@pytest.mark.parametrize("packed", [False, True])
def test_token_ids_come_by_sequence_or_padded_and_are_held_to(model, packed):
    tokens, mask = padded(lambda n: n % 3)
    given = [[each.tolist() for each in SEQUENCES], tokens]
    inputs = {"input_ids": tokens, "attention_mask": mask}
    inputs = {"input_ids": torch.cat(SEQUENCES)[None]} if packed else inputs
    for routes in (Routes.from_engine(model, ARRAYS, mask, packed, token_ids=t) for t in given):
        with replay(model, routes):
            model(**inputs)
        with pytest.raises(InvalidArgumentError, match="holds token"), replay(model, routes):
            model(**inputs | {"input_ids": inputs["input_ids"].roll(1, 1)})


@pytest.mark.parametrize(
    ("tokens", "mask", "message"),
    [
        ([[1] * 7], None, "has 4 rows, wanted 6 or 7"),
        ([[1] * 4], [[0, 1, 1, 1, 1, 1]], "has 4 tokens, wanted the 5 .* or all 6"),
        ([[1] * 5] * 2, None, "holds 2 entries, wanted 1 sequences"),
        ([[1.0] * 5], None, "float64, wanted integers"),
    ],
)
def test_token_ids_that_do_not_fit_are_refused(model, tokens, mask, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Routes.from_engine(model, [engine_array(4)], mask, token_ids=tokens)


@pytest.mark.parametrize("bare", [False, True], ids=["with their layout", "bare ids"])
@pytest.mark.parametrize("sides", [(0, 1), (1, 0)], ids=["right on left", "left on right"])
def test_the_wrong_side_of_padding_is_refused_without_token_ids(model, sides, bare):
    (_, laid_out), (tokens, mask) = (padded(lambda n, s=s: s * (11 - n)) for s in sides)
    routes = Routes.from_engine(model, ARRAYS, laid_out)
    with (
        pytest.raises(InvalidArgumentError, match="same attention_mask"),
        replay(model, Routes(routes.ids) if bare else routes),
    ):
        model(tokens, attention_mask=mask)


def test_a_shuffle_shows_in_the_lengths_and_padding_at_the_end_needs_no_mask(model):
    (tokens, mask), routes = padded(lambda n: 0), Routes.from_engine(model, ARRAYS)
    with replay(model, routes):
        model(tokens[:, :9])
    with replay(model, routes):
        model(tokens, attention_mask=mask)
    with pytest.raises(InvalidArgumentError, match="is padding in the"), replay(model, routes):
        model(tokens.flip(0), attention_mask=mask.flip(0))


@pytest.mark.parametrize("model_type", ["inkling2_loop", "ernie4_5_vl_moe", "longcat_flash"])
def test_rows_are_those_of_the_text_layers_in_the_order_in_which_they_run(model_type):
    model = tiny_model(model_type, with_head=True)
    patch(model)
    with record(model) as wanted:
        model(token_ids())
    rows = list(wanted.ids.values())
    if model_type == "ernie4_5_vl_moe":
        rows.insert(0, torch.zeros_like(rows[0]))  # its dense layer
    routes = Routes.from_engine(model, torch.stack(rows, 2), torch.ones_like(token_ids()))
    assert list(routes.ids) == list(wanted.ids)
    torch.testing.assert_close(routes.ids, wanted.ids)


def test_a_model_with_two_routers_in_a_layer_is_refused():
    with pytest.raises(UnsupportedError, match=r"one router for each layer.*self_attention"):
        Routes.from_engine(tiny_model("jetmoe"), ARRAYS)
