"""plan, permute and combine: eager, compiled, exported and differentiated."""

import re
from pathlib import Path

import pytest
import torch

from moe_router import InvalidArgumentError, Plan, Router
from support import SMALL, assert_same, call_arguments, randn

EXPERTS, HIDDEN = 8, 6


@pytest.fixture
def router():
    return Router(routing=SMALL)


def random_ids(*shape):
    return torch.randint(-1, EXPERTS + 2, shape, generator=torch.Generator().manual_seed(0))


def plain_plan(ids, block_size=1, num_experts=EXPERTS, expert_map=None, empty_slots="drop"):
    experts = ids.flatten().tolist()
    if expert_map is not None:
        experts = [int(expert_map[id_]) if 0 <= id_ < len(expert_map) else -1 for id_ in experts]
    experts = [expert if 0 <= expert < num_experts else -1 for expert in experts]
    runs = range(-1 if empty_slots == "first" else 0, num_experts)
    count, slots, blocks, offsets = len(experts), [], [], []
    for run in runs:
        offsets.append(len(slots))
        own = [slot for slot, expert in enumerate(experts) if expert == run]
        slots += own + [count] * (-len(own) % block_size)
        blocks += [run] * (len(slots) // block_size - len(blocks))
    most = -(-(count + min(count, len(runs)) * (block_size - 1)) // block_size)
    fields = Plan(
        counts=[experts.count(expert) for expert in range(num_experts)],
        offsets=[*offsets[-num_experts:], len(slots)],
        sorted_slots=slots + [count] * (most * block_size - len(slots)),
        slot_rows=[slots.index(slot) if slot in slots else -1 for slot in range(count)],
        block_experts=blocks + [-1] * (most - len(blocks)),
        num_padded=[len(slots)],
    )
    plan = Plan(*(torch.tensor(field, dtype=torch.int32) for field in fields))
    return plan._replace(slot_rows=plan.slot_rows.view(ids.shape))


def plain_permute(hidden, plan):
    tokens = torch.cat([hidden.flatten(0, -2), hidden.new_zeros(1, hidden.shape[-1])])
    return tokens[plan.sorted_slots[: plan.num_padded].long() // plan.slot_rows.shape[-1]]


def plain_combine(outputs, weights, plan):
    read = (plan.slot_rows >= plan.offsets[0]).unsqueeze(-1)
    rows = torch.where(read, outputs[plan.slot_rows.long().clamp(min=0)], 0)
    return (rows * weights.unsqueeze(-1)).sum(dim=-2)


PLANS = [
    {},
    {"block_size": 4},
    {"block_size": 3, "empty_slots": "first"},
    {"block_size": 16, "num_experts": 3, "expert_map": torch.tensor([2, -1, 0, 1, 7, 0])},
]


@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.parametrize("shape", [(0, 2), (1, 2), (19, 3), (2, 5, 3)], ids=str)
def test_the_three_calls_follow_the_contract_for_real_and_meta_tensors(
    array, router, shape, options
):
    ids, weights, hidden = random_ids(*shape), randn(*shape), randn(*shape[:-1], HIDDEN)

    def stage(convert):
        given = {k: convert(v) if torch.is_tensor(v) else v for k, v in options.items()}
        plan = router.plan(convert(ids), **given)
        rows = router.permute(convert(hidden), plan)
        return *plan, rows, router.combine(rows, convert(weights), plan)

    *plan, rows, output = found = [torch.as_tensor(each) for each in stage(array)]
    wanted = plain_plan(ids, **options)
    assert_same(plan, wanted)
    assert_same([rows[: wanted.num_padded]], [plain_permute(hidden, wanted)])
    torch.testing.assert_close(output, plain_combine(rows, weights, wanted))
    traced = stage(lambda tensor: tensor.to("meta"))
    assert [(t.shape, t.dtype) for t in traced] == [(t.shape, t.dtype) for t in found]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rows_keep_their_type(array, router, dtype):
    hidden, plan = array(randn(4, HIDDEN).to(dtype)), router.plan(array(torch.eye(4, 2).int()))
    output = router.combine(router.permute(hidden, plan), array(torch.full((4, 2), 0.5)), plan)
    assert output.dtype == hidden.dtype
    assert (output == hidden).all()


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="Linux has no huge pages here"
)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_large_output_asks_for_huge_pages(router, compiled):
    permute = torch.compile(router.permute, fullgraph=True) if compiled else router.permute
    hidden, plan = torch.randn(1024, 4100), router.plan(torch.eye(1024, 2).int())
    rows = permute(hidden, plan)
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    middle = rows[1024].data_ptr()
    (flags,) = (flags for low, high, flags in mappings if int(low, 16) <= middle < int(high, 16))
    assert "hg" in flags.split()
    assert torch.equal(rows, hidden[plan.sorted_slots // 2])


def test_a_large_numpy_output_has_every_row(router):
    hidden = torch.randn(1024, 4101).numpy()
    plan = router.plan(random_ids(1024, 2).clamp(0, 3).numpy())
    assert (router.permute(hidden, plan) == hidden[plan.sorted_slots // 2]).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_plan_writes_only_the_buffers_that_it_is_given_and_fills_their_tails(router, compiled):
    ids, wanted = random_ids(5, 2), plain_plan(random_ids(5, 2), 4)
    out = Plan(sorted_slots=torch.zeros(50).int(), block_experts=torch.zeros(20).int())

    def plan(ids, out):
        return router.plan(ids, 4, out=out)

    found = (torch.compile(plan, fullgraph=True) if compiled else plan)(ids, out)
    assert found.sorted_slots is out.sorted_slots
    assert found.counts is None
    assert out.sorted_slots.tolist() == wanted.sorted_slots.tolist() + [10] * 14
    assert out.block_experts.tolist() == wanted.block_experts.tolist() + [-1] * 11


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_wrong_call_names_its_cause_and_writes_nothing(router, device):
    ids, hidden = random_ids(5, 2).to(device), randn(5, HIDDEN).to(device)
    plan, short = router.plan(ids), torch.full((9,), 7, dtype=torch.int32, device=device)
    rows = router.permute(hidden, plan)
    for words, call in {
        "block_size is 0, wanted 1 to 1024": lambda: router.plan(ids, 0),
        "block_size is 1025": lambda: router.plan(ids, 1025),
        "num_experts is 0": lambda: router.plan(ids, num_experts=0),
        "num_experts is 8193": lambda: router.plan(ids, num_experts=8193),
        "empty_slots is 'last'": lambda: router.plan(ids, empty_slots="last"),
        "ids: type is f32": lambda: router.plan(hidden),
        r"ids: shape is \[10\]": lambda: router.plan(ids.flatten()),
        "sorted_slots: length is 9": lambda: router.plan(ids, out=Plan(sorted_slots=short)),
        "out has no buffer": lambda: router.plan(ids, out=Plan()),
        r"hidden_states: shape is \[4, 6\], wanted \[5": lambda: router.permute(hidden[1:], plan),
        r"weights: shape is \[5, 6\]": lambda: router.combine(rows, hidden, plan),
    }.items():
        with pytest.raises(InvalidArgumentError, match=words):
            call()
    assert device == "meta" or (short == 7).all()


def test_a_plan_or_rows_that_lack_a_part_are_refused(router):
    plan, weights = router.plan(torch.eye(5, 2).int()), randn(5, 2)
    with pytest.raises(InvalidArgumentError, match="number of rows is 9, wanted at least 10"):
        router.combine(randn(9, HIDDEN), weights, plan)
    with pytest.raises(TypeError, match="slot_rows is of type NoneType"):
        router.permute(randn(5, HIDDEN), plan._replace(slot_rows=None))
    with pytest.raises(TypeError, match="plan is of type Tensor"):
        router.permute(randn(5, HIDDEN), plan.sorted_slots)
    with pytest.raises(TypeError, match="block_size is of type float"):
        router.plan(plan.slot_rows, 2.0)


@pytest.mark.parametrize("options", PLANS, ids=str)
def test_permute_and_combine_have_the_plain_gradients_and_never_read_the_tail(options):
    router = Router(routing=SMALL, uses=["plan", "permute", "combine"])
    plan = router.plan(random_ids(2, 5, 3), **options)
    live, tail = int(plan.num_padded), len(plan.sorted_slots) - int(plan.num_padded)
    hidden, weights = randn(2, 5, HIDDEN).requires_grad_(), randn(2, 5, 3).requires_grad_()

    def gradients(permute, combine):
        rows = permute(hidden, plan)[:live]
        outputs = torch.cat([rows.sin(), torch.full((tail, HIDDEN), torch.nan)])
        loss = (combine(outputs, weights, plan) * randn(2, 5, HIDDEN, seed=1)).sum()
        return torch.autograd.grad(loss + rows.square().sum(), (hidden, weights))

    found = gradients(router.permute, router.combine)
    torch.testing.assert_close(found, gradients(plain_permute, plain_combine))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router(routing=SMALL)
        self.gate = torch.nn.Parameter(randn(EXPERTS, HIDDEN, seed=1))

    def forward(self, hidden):
        logits = self.router.logits(hidden, gate_weight=self.gate)
        weights, ids = self.router.route(logits)
        plan = self.router.plan(ids, block_size=4, empty_slots="first")
        factors = plan.block_experts.repeat_interleave(4).unsqueeze(1) + 2
        return self.router.combine(self.router.permute(hidden, plan) * factors, weights, plan)


def test_inductor_compiles_the_whole_stage_and_its_backward_for_any_batch():
    torch.compiler.reset()
    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (7, 2, 50):
        inputs = randn(tokens, HIDDEN).requires_grad_(), layer.gate
        found, wanted = compiled(inputs[0]), layer(inputs[0])
        assert_same([found], [wanted])
        torch.testing.assert_close(
            torch.autograd.grad(found.square().sum(), inputs),
            torch.autograd.grad(wanted.square().sum(), inputs),
            rtol=1e-4,
            atol=1e-3,
        )


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_stage_serves_any_batch_and_follows_its_weight(tmp_path, strict):
    layer, shapes = Layer(), ({0: torch.export.Dim("batch"), 1: torch.export.Dim("position")},)
    program = torch.export.export(
        layer, (randn(2, 5, HIDDEN),), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    for shape in ((1, 1), (3, 17)):
        assert_same([loaded(randn(*shape, HIDDEN))], [layer(randn(*shape, HIDDEN))])
        for module in (layer, loaded):
            module.gate.data.neg_()


def test_the_operators_pass_opcheck(router):
    ids = torch.eye(5, 2).long()
    plan = router.plan(ids)._asdict()
    hidden, weights = randn(5, HIDDEN).requires_grad_(), randn(5, 2).requires_grad_()
    permute = {"hidden_states": hidden, **{k: plan[k] for k in ("sorted_slots", "slot_rows")}}
    combine = {"expert_outputs": randn(10, HIDDEN).requires_grad_(), "weights": weights}
    combine |= {k: plan[k] for k in ("slot_rows", "offsets")}
    planning = call_arguments(router, "plan", {"ids": ids}, ",".join(plan))
    for arguments in (
        planning,
        call_arguments(router, "permute", permute, "rows"),
        call_arguments(router, "combine", combine, "output"),
    ):
        torch.library.opcheck(torch.ops.moe_router.call.default, arguments)
    torch.library.opcheck(torch.ops.moe_router.call_out.default, (*planning, [*plan.values()]))


def test_plan_counts_the_blocks_of_empty_slots_into_a_buffer(array, router):
    ids, counts = array(torch.tensor([[-1, 2], [-1, -1]])), array(torch.zeros(2).int())
    out = Plan(num_padded=counts[:1])
    router.plan(ids, 2, empty_slots="first", out=out, num_empty_blocks=counts[1:])
    assert counts.tolist() == [6, 2]
    with pytest.raises(InvalidArgumentError, match="num_empty_blocks is given, but out is not"):
        router.plan(ids, num_empty_blocks=counts[1:])
