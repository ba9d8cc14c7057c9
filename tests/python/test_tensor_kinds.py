"""Tensors that are not plain matrices: leading dimensions, flags, wrappers, devices and modes."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from moe_router import InvalidArgumentError, Router, RouterError, UnsupportedError, grouped_topk
from support import SMALL, assert_same, randn

BIASED = {**SMALL, "use_correction_bias": True}


@pytest.mark.parametrize(
    "view",
    [
        lambda whole: whole,
        lambda whole: whole[:, :2],
        lambda whole: whole[:, :1],
        lambda whole: whole[:, :0],
        lambda whole: whole.transpose(0, 1),
        lambda whole: whole[:1].expand(3, *whole.shape[1:]),
        lambda whole: whole[None, :, None],
    ],
    ids=["whole", "cut", "one position", "empty", "transposed", "expanded", "four"],
)
def test_leading_dimensions_are_rows_in_their_order(array, view):
    router, logits, mask = Router(routing=SMALL), view(randn(2, 3, 8)), view(randn(2, 3) > 1)
    flat = router.route(logits.reshape(-1, 8), padding_mask=mask.flatten(), emit="packed")
    wanted = [output.view(*mask.shape, 2) for output in flat]
    for given in (mask, mask.flatten()):
        assert_same(router.route(array(logits), padding_mask=array(given), emit="packed"), wanted)
    traced = router.route(logits.to("meta"), padding_mask=mask.to("meta"), emit="packed")
    assert [output.shape for output in traced] == [output.shape for output in wanted]


@pytest.mark.parametrize(
    "given",
    [
        {"logits": randn(6, 7)},
        {"logits": randn(8)},
        {"logits": randn(6, 8).double()},
        {"logits": randn(2, 3, 8), "padding_mask": randn(3, 2) > 0},
        {"correction_bias": None},
        {"correction_bias": randn(9)},
        {"correction_bias": randn(1, 1, 8)},
        {"forced_ids": randn(6, 2)},
        {"forced_ids": randn(5, 2).int()},
        {"token_ids": randn(6).int()},
        {"padding_mask": randn(6) > 0, "num_valid_tokens": torch.tensor(3)},
        {"hidden_states": randn(6, 4), "gate_weight": randn(8, 4)},
        {"logits": None, "hidden_states": randn(6, 4), "gate_weight": randn(8, 5)},
        {"emit": "logits"},
    ],
    ids=lambda given: "-".join(given),
)
def test_fake_and_meta_tensors_are_refused_in_a_real_calls_words(given):
    router, messages = Router(routing=BIASED), set()
    call = {"logits": randn(6, 8), "correction_bias": randn(8), **given}
    for convert in (torch.clone, lambda tensor: tensor.to("meta"), FakeTensorMode().from_tensor):
        with pytest.raises(InvalidArgumentError) as refusal:
            router.route(**{k: convert(v) if torch.is_tensor(v) else v for k, v in call.items()})
        messages.add(str(refusal.value))
    assert len(messages) == 1


def test_tracing_refuses_what_the_routers_uses_leave_out():
    logits = randn(6, 8).to("meta")
    with pytest.raises(InvalidArgumentError, match="needs packed, but the router's uses"):
        Router(routing=SMALL, uses=[]).route(logits, emit="packed")


@pytest.mark.parametrize("name", ["logits", "correction_bias", "padding_mask", "expert_load"])
@pytest.mark.parametrize("tokens", [0, 6])
def test_one_tensor_on_meta_among_real_ones_is_refused(name, tokens):
    call = {"logits": randn(tokens, 8), "correction_bias": randn(8)}
    call |= {"padding_mask": randn(tokens) > 0, "expert_load": torch.zeros(8).int()}
    with pytest.raises(InvalidArgumentError, match="meta"):
        Router(routing=BIASED).route(**call | {name: call[name].to("meta")})


def test_a_fake_tensor_on_another_device_is_refused():
    router = Router(routing=SMALL)
    with FakeTensorMode(), pytest.raises(InvalidArgumentError, match="logits is on cuda:0, wanted"):
        router.route(torch.empty(6, 8, device="cuda:0"))


def test_grouped_topk_and_gates_refuse_meta_too():
    with pytest.raises(InvalidArgumentError, match="meta"):
        grouped_topk(randn(6, 8), 2, 1, 2, True, 1.0, randn(8).to("meta"))
    with pytest.raises(InvalidArgumentError, match="gate_weight is not a dense tensor"):
        Router(routing=SMALL).prepare_gate(randn(8, 4).to("meta"))


@pytest.mark.parametrize("array", ["torch", "torch without DLPack's exchange"], indirect=True)
def test_flags_that_change_a_tensors_values_count(array):
    router, logits, ids = Router(routing=SMALL), randn(6, 8), torch.eye(6, 2).long()
    assert_same(router.route(torch._neg_view(logits)), router.route(-logits))
    assert_same(
        router.route(logits, forced_ids=torch._neg_view(-ids)), router.route(logits, forced_ids=ids)
    )
    assert_same(router.route(torch._efficientzerotensor(6, 8)), router.route(0 * logits))
    load = torch._neg_view(torch.zeros(8).int())
    assert router.route(logits, expert_load=load)[1].numel() == load.sum()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:Sparse CSR")
@pytest.mark.parametrize("array", ["torch", "torch without DLPack's exchange"], indirect=True)
def test_a_tensor_without_plain_memory_is_refused(array):
    freed = randn(6, 8)[2:]
    freed.untyped_storage().resize_(0)
    nested = [randn(2, 8), randn(3, 8)]
    for logits in (
        freed,
        randn(6, 8).to_sparse_csr(),
        randn(6, 8).to_mkldnn(),
        torch.nested.nested_tensor(nested),
        torch.nested.nested_tensor(nested, layout=torch.jagged),
    ):
        with pytest.raises(InvalidArgumentError, match="logits is not a dense tensor"):
            Router(routing=SMALL).route(logits)
        with pytest.raises(InvalidArgumentError, match="gate_weight is not a dense tensor"):
            Router(routing=SMALL).prepare_gate(logits)


def test_a_masked_array_is_refused():
    with pytest.raises(InvalidArgumentError, match="logits has masked elements"):
        Router(routing=SMALL).route(np.ma.masked_less(randn(6, 8).numpy(), 0))


def test_counts_that_overlap_themselves_are_refused(array):
    router, load = Router(routing=SMALL), torch.zeros(1).int().expand(8)
    with pytest.raises(InvalidArgumentError, match="expert_load has a stride of 0"):
        router.route(array(randn(6, 8)), expert_load=array(load))
    with pytest.raises(InvalidArgumentError, match="expert_load has a stride of 0"):
        router.route(randn(6, 8).requires_grad_(), expert_load=load)
    assert not load.any()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_default_device_changes_nothing_and_stays_set(device):
    router, logits = Router(routing=SMALL), randn(6, 8)
    wanted = router.route(logits)
    with torch.device(device):
        found = router.route(logits)
        with pytest.raises(InvalidArgumentError):
            router.route(logits[:, 1:])
        assert torch.empty(1).device.type == device
    assert_same(found, wanted)


def test_any_other_function_mode_sees_the_operator():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    router, logits = Router(routing=SMALL), randn(6, 8)
    with Watching():
        router.route(logits)
    assert torch.ops.moe_router.call.default in seen


def test_vmap_maps_over_any_input_and_functionalize_passes_through():
    router, logits, biases = Router(routing=BIASED), randn(6, 3, 8), randn(3, 8, seed=1)

    def route(logits, bias):
        return *router.route(logits, correction_bias=bias), *grouped_topk(
            logits, 2, 1, 2, True, 1.0, bias, 1
        )

    def stacked(samples):
        return [torch.stack(outputs) for outputs in zip(*samples, strict=True)]

    both = stacked(map(route, logits.unbind(1), biases))
    assert_same(torch.vmap(route, (1, 0))(logits, biases), both)
    only_bias = stacked(route(logits[:, 0], bias) for bias in biases)
    assert_same(torch.vmap(route, (None, 0))(logits[:, 0], biases), only_bias)

    def changed_view(logits):
        view = logits[1:]
        logits.neg_()
        return route(view, biases[0])

    assert_same(
        torch.func.functionalize(changed_view)(logits.clone()), route(-logits[1:], biases[0])
    )


def test_vmap_and_torch_func_refuse_to_write_to_a_callers_tensor():
    router, load = Router(routing=SMALL), torch.zeros(8).int()
    with pytest.raises(UnsupportedError, match="expert_load under vmap"):
        torch.vmap(lambda logits: router.route(logits, expert_load=load))(randn(3, 6, 8))
    out = torch.zeros(6, 2), torch.zeros(6, 2).int()
    with pytest.raises(UnsupportedError, match="weights, ids under vmap or torch"):
        torch.func.functionalize(lambda logits, out: router.route(logits, out=out))(
            randn(6, 8), out
        )
    with pytest.raises(RouterError, match=r"logits: shape is \[8\]"):
        torch.vmap(router.route)(randn(6, 8))
