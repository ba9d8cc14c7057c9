"""Eager calls: every tensor, type and layout, from NumPy and from torch."""

import numpy as np
import pytest
import torch

from moe_router import InvalidArgumentError, Router, grouped_topk
from support import DEEPSEEK, MODELS, SMALL, assert_same, randn
from torch_router import torch_router


@pytest.mark.parametrize("config", sorted(MODELS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_model_routes_as_plain_torch_does(config):
    router = Router(config)
    experts = router.routing["num_experts"]
    logits = randn(33, experts)
    bias = 0.05 * randn(experts, seed=1) if router.routing["use_correction_bias"] else None

    def spread(weights, ids):
        return torch.zeros_like(logits).scatter(1, ids.long(), weights)

    torch.testing.assert_close(
        spread(*router.route(logits, correction_bias=bias)),
        spread(*torch_router(router.routing)(logits, bias)),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [0, 1, 7])
def test_outputs_are_of_the_inputs_library(array, dtype, tokens):
    router, logits, bias = Router(DEEPSEEK), randn(tokens, 256).to(dtype), randn(256).to(dtype)
    weights, ids = router.route(array(logits), correction_bias=array(bias))
    assert type(weights) is type(ids) is type(array(logits))
    assert weights.shape == ids.shape == (tokens, 8)
    assert_same((weights, ids), router.route(logits.float(), correction_bias=bias.float()))


@pytest.mark.parametrize(
    "view",
    [
        lambda wide: wide[::2, 3:11],
        lambda wide: wide[:, :16:2],
        lambda wide: wide[:8].T,
        lambda wide: wide[:1, :8].expand(5, 8),
        lambda wide: wide[:, :1].expand(-1, 8),
        lambda wide: wide.as_strided((6, 8), (3, 1)),
        lambda wide: wide.as_strided((1, 8), (0, 1)),
    ],
    ids=["rows", "columns", "transposed", "one row", "one column", "overlapping", "lone row"],
)
def test_any_strides_give_the_answer_of_a_contiguous_copy(array, view):
    router = Router(routing={**SMALL, "use_correction_bias": True})
    logits, bias = view(randn(12, 20)), randn(8, 3, seed=1)[:, 1]
    assert_same(
        router.route(array(logits), correction_bias=array(bias)),
        router.route(torch.tensor(logits.tolist()), correction_bias=bias.contiguous()),
    )


def test_numpy_may_be_reversed_swapped_unaligned_or_read_only():
    router, logits = Router(routing=SMALL), randn(6, 8).numpy()
    unaligned = np.frombuffer(b"." + logits.tobytes(), np.float32, offset=1).reshape(6, 8)
    for given in (logits[::-1], logits[:, ::-1], logits.astype(">f4"), unaligned):
        assert_same(router.route(given), router.route(np.array(given.tolist(), np.float32)))


def test_a_lazily_negated_tensor_keeps_its_sign():
    router = Router(routing={**SMALL, "use_correction_bias": True})
    logits, bias = randn(6, 8), randn(8, seed=1)
    assert_same(
        router.route(logits, correction_bias=torch.complex(bias, bias).conj().imag),
        router.route(logits, correction_bias=-bias),
    )


def test_rows_with_a_stride_are_read_in_place(array):
    # The host sees an overlap only if it is given the caller's own memory for both.
    memory = torch.zeros(4, 16)
    with pytest.raises(InvalidArgumentError, match="overlap"):
        Router(routing=SMALL).route(
            array(memory[:, :8]), expert_load=array(memory.view(torch.int32)[1, :8])
        )


def test_serving_tensors_and_extra_outputs_go_by_name(array):
    router = Router(routing={**SMALL, "num_physical_experts": 16, "num_fused_shared_experts": 1})
    logits = torch.arange(8.0).repeat(3, 1)
    weights, ids, load, logical_ids, packed = map(
        torch.as_tensor,
        router.route(
            array(logits),
            logical_to_physical=array(torch.arange(16).reshape(8, 2)),
            replica_count=array(torch.full((8,), 2, dtype=torch.int32)),
            expert_scale=array(torch.full((8,), 3.0)),
            num_valid_tokens=array(torch.tensor(2)),
            emit=("expert_load", "logical_ids", "packed"),
            ids_dtype=array(torch.arange(1)).dtype,
        ),
    )
    assert ids.dtype == torch.int64
    assert ids.tolist() == [[14, 12, 16], [15, 13, 16], [-1, -1, -1]]
    assert logical_ids.tolist() == [[7, 6], [7, 6], [-1, -1]]
    assert load.tolist() == [0] * 12 + [1] * 4
    assert torch.equal(packed >> 16, ids.int())
    assert weights.sum(dim=1).tolist() == pytest.approx([4, 4, 0])


def test_ids_can_be_replayed_or_looked_up(array):
    router, logits = Router(routing=SMALL), array(randn(3, 8))
    table, tokens = torch.tensor([[0, 1], [5, 2]]), torch.tensor([1, 0, 1])
    mask = array(torch.tensor([False, True, False]))
    replayed = router.route(logits, forced_ids=array(table[tokens]), padding_mask=mask)
    assert replayed[1].tolist() == [[5, 2], [-1, -1], [5, 2]]
    assert_same(
        router.route(
            logits, token_ids=array(tokens), token_to_experts=array(table), padding_mask=mask
        ),
        replayed,
    )


def test_expert_load_is_added_to_in_any_layout():
    router, logits = Router(routing=SMALL), np.arange(8, dtype=np.float32)[None]
    for load in (np.ones(8, np.int32), np.ones(16, np.int32)[::2], np.ones(8, np.int32)[::-1]):
        router.route(logits, expert_load=load)
        assert load.tolist() == [1] * 6 + [2] * 2
    with pytest.raises(InvalidArgumentError, match="expert_load is read-only"):
        router.route(logits, expert_load=np.broadcast_to(np.int32(0), 8))


def test_route_writes_to_the_callers_buffers(array):
    router, logits = Router(routing=SMALL), randn(2, 3, 8)
    wanted = router.route(logits, emit="packed", ids_dtype=torch.int64)
    weights, ids = torch.zeros(2, 3, 5), torch.zeros(2, 3, 2, dtype=torch.int64)
    out = array(weights[..., 1:3]), array(ids), None
    found = router.route(array(logits), emit="packed", out=out)
    assert found[0] is out[0]
    assert_same((weights[..., 1:3], ids, found[2]), wanted)
    assert not weights[..., 3:].any()
    for wrong, words in (
        ((weights[..., :3], ids), r"weights: shape is \[6, 3\]"),
        ((weights[..., :4:2], ids), "weights can't be written in place"),
        ((logits[..., :2], ids), "overlap"),
        ((ids,), "out has 1 entries"),
    ):
        with pytest.raises(InvalidArgumentError, match=words):
            router.route(array(logits), out=[*map(array, wrong)])
    with pytest.raises(InvalidArgumentError, match="ids_dtype is int32, but the ids in out"):
        router.route(array(logits), out=out[:2], ids_dtype=np.int32)


def test_the_later_rules_take_their_tensors_by_name(array):
    router = Router(routing={**SMALL, "use_correction_bias": True, "scoring_func": "none"})
    tensors = {
        "logits": torch.ones(3, 8),
        "correction_bias": torch.stack([torch.arange(8.0), -torch.arange(8.0)]),
        "bias_index": torch.tensor([0, 1, 0]),
        "forced_ids": torch.tensor([[2, 3]]).expand(3, 2),
        "forced_mask": torch.tensor([False, False, True]),
        "expert_map": torch.arange(8) - 1,
    }
    given = {name: array(tensor) for name, tensor in tensors.items()}
    _, ids, dropped = router.route(emit="dropped_weight", **given)
    assert ids.tolist() == [[6, 5], [-1, 0], [1, 2]]
    assert dropped.tolist() == [0, 0.5, 0]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"logits": randn(2, 7)}, r"logits.*7.*8"),
        ({"logits": randn(8)}, "logits"),
        ({"logits": randn(2, 8).double()}, "logits has type (torch.)?float64"),
        ({"logits": randn(2, 8).int()}, "logits.*i32"),
        ({"logits": None}, "logits or hidden_states"),
        ({"correction_bias": randn(8)}, "use_correction_bias"),
        ({"padding_mask": torch.zeros(2, dtype=torch.uint8)}, "padding_mask has type"),
        ({"gate_bias": randn(8)}, "gate_bias needs gate_weight"),
        ({"gate_weight": randn(8, 4)}, "gate_weight needs hidden_states"),
        ({"emit": ["logical"]}, "'logical', wanted logical_ids"),
        ({"emit": ["packed", "packed"]}, "twice"),
        ({"emit": "expert_load", "expert_load": torch.zeros(8).int()}, "both"),
        ({"ids_dtype": np.int16}, "int16"),
    ],
)
def test_a_wrong_call_names_its_cause(array, given, words):
    call = {"logits": randn(2, 8), **given}
    call = {name: array(value) if torch.is_tensor(value) else value for name, value in call.items()}
    with pytest.raises(InvalidArgumentError, match=words):
        Router(routing=SMALL).route(**call)


def test_what_is_no_tensor_of_the_calls_library_is_a_type_error():
    router = Router(routing=SMALL)
    with pytest.raises(TypeError, match="logits is of type list"):
        router.route([[0.0] * 8])
    with pytest.raises(TypeError, match=r"expert_scale is of type .*ndarray"):
        router.route(randn(2, 8), expert_scale=np.ones(8, np.float32))
    for logits in (randn(2, 8), randn(2, 8).to("meta")):
        with pytest.raises(TypeError, match="route has no input named 'bias'"):
            router.route(logits, bias=None)
    with pytest.raises(TypeError, match="gate is of type Tensor"):
        router.route(hidden_states=randn(2, 4), gate=randn(8, 4))
    with pytest.raises(InvalidArgumentError, match="logits is not a dense tensor"):
        router.route(randn(2, 8).to_sparse())


def test_grouped_topk_takes_vllms_arguments(array):
    logits, bias = randn(9, 256), 0.05 * randn(256, seed=1)
    wanted = Router(DEEPSEEK).route(logits, correction_bias=bias)
    assert_same(grouped_topk(array(logits), 8, 4, 8, True, 2.5, array(bias), 1), wanted)
    weights, ids = grouped_topk(array(logits.sigmoid()), 8, 4, 8, True, 2.5, array(bias))
    torch.testing.assert_close((torch.as_tensor(weights), torch.as_tensor(ids)), wanted)
    padding = logits[:, 0] > 0
    assert_same(
        grouped_topk(array(logits), 8, 4, 8, True, 2.5, array(bias), 1, array(padding)),
        Router(DEEPSEEK).route(logits, correction_bias=bias, padding_mask=padding),
    )
    with pytest.raises(InvalidArgumentError, match="scoring_func is 2"):
        grouped_topk(array(logits), 8, 4, 8, True, 2.5, array(bias), 2)


@pytest.mark.parametrize("renormalize", [False, True])
def test_grouped_topk_keeps_negative_scores_as_vllm_does(array, renormalize):
    scores, bias = randn(40, 16) + torch.linspace(-4, 4, 40)[:, None], 0.3 * randn(16, seed=1)
    padding = torch.arange(40) % 7 == 0
    keys = (scores + bias).view(40, 4, 4)
    dropped = keys.topk(2).values.sum(-1).topk(2, largest=False).indices
    ids = keys.scatter(1, dropped[..., None].expand(-1, -1, 4), -torch.inf).flatten(1).topk(3)[1]
    weights = scores.gather(1, ids)
    weights = 2.5 * weights / (weights.sum(1, keepdim=True) if renormalize else 1)
    wanted = weights.masked_fill(padding[:, None], 0), ids.int().masked_fill(padding[:, None], -1)
    for given in (array, lambda tensor: tensor.clone().requires_grad_(tensor is scores)):
        found = grouped_topk(
            given(scores), 4, 2, 3, renormalize, 2.5, given(bias), 0, given(padding)
        )
        torch.testing.assert_close(tuple(map(torch.as_tensor, found)), wanted)
