"""Expert parallelism over two gloo ranks on the loopback interface."""

import torch
import torch.distributed as dist

from moe_router import Router
from ranks import RANKS, on_two_ranks
from support import SMALL, randn

EXPERTS, PHYSICAL, HIDDEN, TOKENS = 8, 12, 16, 37
PER_RANK = PHYSICAL // RANKS
# The logical expert in each physical slot. Four have a replica, on the other rank or the same one.
HOSTED = [0, 1, 2, 3, 3, 7, 4, 5, 6, 7, 0, 1]
# Each rank's tokens. The idle rank of the last two still serves its experts.
SPLITS = [(20, 17), (TOKENS, 0), (0, TOKENS)]


def placement():
    slots = [[slot for slot, e in enumerate(HOSTED) if e == expert] for expert in range(EXPERTS)]
    return {
        "logical_to_physical": torch.tensor([[*own, -1][:2] for own in slots]),
        "replica_count": torch.tensor([len(own) for own in slots]),
    }


def run_experts(rows, logical_ids):
    """Elementwise, so that a row's bits don't depend on its batch."""
    return rows * randn(EXPERTS, HIDDEN, seed=1)[logical_ids]


def route(router, hidden, **tensors):
    gate = router.prepare_gate(randn(EXPERTS, HIDDEN, seed=2))
    bias = 0.05 * randn(EXPERTS, seed=3)
    return router.route(hidden_states=hidden, gate=gate, correction_bias=bias, **tensors)


def exchange(tensor, sent, received):
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent)
    return result


def parallel_layer(router, hidden):
    load = torch.zeros(PHYSICAL, dtype=torch.int32)
    weights, ids = route(router, hidden, expert_load=load, **placement())
    plan = router.plan(ids)
    sent = plan.counts.view(RANKS, PER_RANK).sum(dim=1)
    received = exchange(sent, [1] * RANKS, [1] * RANKS).tolist()
    rows = exchange(router.permute(hidden, plan), sent.tolist(), received)
    physical_ids = exchange(plan.block_experts, sent.tolist(), received)
    returned = exchange(serve(router, rows, physical_ids), received, sent.tolist())
    dist.all_reduce(load)
    return router.combine(returned, weights, plan), load


def serve(router, rows, physical_ids):
    """Rows arrive rank by rank. A second plan groups them by this rank's own experts."""
    first = dist.get_rank() * PER_RANK
    ids, to_local = physical_ids.unsqueeze(1), torch.arange(PHYSICAL) - first
    plan = router.plan(ids, block_size=4, num_experts=PER_RANK, expert_map=to_local)
    assert plan.counts.sum() == len(rows), "a row came to the wrong rank"
    logical_ids = torch.tensor(HOSTED)[first + plan.block_experts].repeat_interleave(4)
    outputs = run_experts(router.permute(rows, plan), logical_ids)
    return router.combine(outputs, torch.ones(len(rows), 1), plan)


def run_rank(rank, router):
    hidden = randn(TOKENS, HIDDEN)
    return [parallel_layer(router, hidden.split(split)[rank]) for split in SPLITS]


def test_two_ranks_with_replicas_equal_one_process_even_when_one_is_idle(tmp_path):
    routing = {**SMALL, "use_correction_bias": True, "num_physical_experts": PHYSICAL}
    router = Router(routing=routing, backend="cpu_generic")
    ranks = on_two_ranks(run_rank, tmp_path, router)

    hidden = randn(TOKENS, HIDDEN)
    weights, ids = route(router, hidden)
    plan = router.plan(ids)
    outputs = run_experts(router.permute(hidden, plan), plan.block_experts)
    wanted = router.combine(outputs, weights, plan)
    plain = (run_experts(hidden.unsqueeze(1), ids) * weights.unsqueeze(-1)).sum(dim=1)
    torch.testing.assert_close(wanted, plain)
    for (first, load), (second, _) in zip(*ranks, strict=True):
        assert torch.equal(torch.cat([first, second]), wanted)
        by_expert = torch.zeros(EXPERTS).index_add(0, torch.tensor(HOSTED), load.float())
        assert by_expert.tolist() == ids.flatten().bincount(minlength=EXPERTS).tolist()
        assert load.all(), "each replica must get work, or placement goes untested"
