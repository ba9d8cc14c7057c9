"""expert_load counts each slot once: in i32 and i64, on threads, compiled and checkpointed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_router import InvalidArgumentError, Router, UnsupportedError
from support import SMALL, randn

pytestmark = pytest.mark.usefixtures("one_thread")

CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default]),
    },
}


@pytest.fixture
def router():
    torch.compiler.reset()
    return Router(routing=SMALL)


def counts_of(router, logits):
    return router.route(logits.detach())[1].flatten().bincount(minlength=8).tolist()


@pytest.mark.parametrize("step", [1, 3])
def test_i64_counts_pass_the_range_of_i32(array, router, step):
    logits, start = randn(9, 8), 2**31 - 1
    load = torch.full((8 * step,), start)[::step]
    router.route(array(logits), expert_load=array(load))
    router.route(array(logits), emit="expert_load", out=(None, None, array(load)))
    router.route(logits.requires_grad_(), expert_load=load)
    assert (load - start).tolist() == [3 * count for count in counts_of(router, logits)]
    with pytest.raises(InvalidArgumentError, match=r"expert_load.*\[7\]"):
        router.route(array(logits.detach()), expert_load=array(load[:7]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_threads_lose_no_counts_whichever_way_each_calls(dtype):
    router = Router(routing={**SMALL, "num_experts": 4096, "top_k": 64})
    load, many, one = torch.zeros(4096, dtype=dtype), randn(16, 4096), randn(1, 4096)
    compiled = torch.compile(lambda: router.route(one, expert_load=load), fullgraph=True)
    calls = [
        lambda: router.route(many, expert_load=load),
        lambda: router.route(many.numpy(), expert_load=load.numpy()),
        lambda: router.route(one.clone().requires_grad_(), expert_load=load),
        compiled,
    ]
    compiled()
    load.zero_()
    with ThreadPoolExecutor(len(calls)) as pool:
        slots = pool.map(lambda call: sum(len(call()[1]) * 64 for _ in range(1000)), calls)
        assert sum(slots) == load.sum()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_recomputation_counts_nothing(router, kind, frozen):
    loads, logits = torch.zeros(2, 8, dtype=torch.int32), randn(6, 8).requires_grad_()

    def layers(logits):
        routed = logits.detach() if frozen else logits
        first, second = (router.route(routed, expert_load=loads[at])[0] for at in (0, 1))
        return (first * second * logits[:, :2]).square().sum()

    for _ in range(2):
        loads.zero_()
        sum(checkpoint(layers, logits, **CHECKPOINTS[kind]) for _ in range(3)).backward()
        assert loads.tolist() == [[3 * count for count in counts_of(router, logits)]] * 2


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_recomputation_of_compiled_code_counts_nothing(router, backend):
    load, logits = torch.zeros(8, dtype=torch.int64), randn(6, 8).requires_grad_()

    def twice(logits):
        first, second = (router.route(logits, expert_load=load)[0] for _ in range(2))
        return (first * second).sum()

    compiled = torch.compile(twice, fullgraph=True, backend=backend)
    checkpoint(compiled, logits, use_reentrant=False).backward()
    assert load.tolist() == [2 * count for count in counts_of(router, logits)]


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_counts_that_a_recomputation_starts_afresh_are_filled_again(router, kind):
    def balance_loss(logits):
        load = torch.zeros(8, dtype=torch.int32)
        router.route(logits, expert_load=load)
        return (load * logits.softmax(-1).mean(0)).sum()

    logits = randn(6, 8).requires_grad_()
    checkpoint(balance_loss, logits, **CHECKPOINTS[kind]).backward()
    torch.testing.assert_close(logits.grad, torch.autograd.grad(balance_loss(logits), logits)[0])


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_counts_that_are_cleared_inside_a_checkpoint_are_refused(router, backend):
    def loss_of(logits, load):
        return router.route(logits, expert_load=load)[0].square().sum()

    load = torch.zeros(8, dtype=torch.int32)
    run = torch.compile(loss_of, fullgraph=True, backend=backend) if backend else loss_of
    loss = checkpoint(
        lambda logits: run(logits, load.zero_()),
        randn(6, 8).requires_grad_(),
        use_reentrant=False,
    )
    with pytest.raises(UnsupportedError, match="Clear it before the checkpoint"):
        loss.backward()
