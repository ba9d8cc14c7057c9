"""Whose threads route, and what other Python threads may do meanwhile."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from moe_router import Router
from support import DEEPSEEK, SMALL, assert_same, randn, run_python


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_pinned_caller_routes_on_torchs_threads_and_starts_none():
    run_python(
        """
        import os, sys, time
        import torch
        from moe_router import Router

        def threads():
            return set(map(int, os.listdir("/proc/self/task")))

        def others_share(router):
            # Of the CPU time that routing takes, not of the time on the clock.
            process, own = time.process_time(), time.thread_time()
            for _ in range(10):
                outputs = router.route(logits, correction_bias=bias)
            process, own = time.process_time() - process, time.thread_time() - own
            return 1 - own / process, outputs

        def shares_work(router):
            # After a wait at the barrier, which a busy machine can cause, it works alone a while.
            return any(others_share(router)[0] > 0.1 for _ in range(200))

        torch.set_num_threads(2)
        logits, bias = torch.randn(32768, 256).add_(1), torch.randn(256)  # starts torch's threads
        first, second = sorted(os.sched_getaffinity(0))[:2]
        before = threads()
        for thread in before:
            os.sched_setaffinity(thread, {first if thread == os.getpid() else second})

        router = Router(sys.argv[1])
        assert shares_work(router)
        with_two = others_share(router)[1]
        logits.requires_grad_()  # through the operator
        assert shares_work(router)
        logits.requires_grad_(False)
        assert others_share(Router(sys.argv[1], threads=1))[0] < 0.05
        assert threads() == before
        whole, logits = logits, logits[:256]
        time.sleep(0.01)
        assert max(others_share(router)[0] for _ in range(5)) < 0.05, "a short call woke the team"
        logits = whole
        torch.set_num_threads(1)
        share, with_one = others_share(router)
        assert share < 0.05, share
        assert threads() <= before
        torch.testing.assert_close(with_two, with_one, rtol=0, atol=0)
        """,
        DEEPSEEK,
        env={**os.environ, "OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"},
    )


def test_another_thread_runs_during_a_large_batch():
    router, logits = Router(routing=SMALL, threads=1), randn(1 << 20, 8).numpy()
    router.route(logits[:1])
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the GIL changes hands only when it is released
    try:
        go.set()
        for _ in range(200):
            if not ran:
                router.route(logits)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("numpy", [False, True])
def test_threads_share_a_router_and_its_counts(numpy):
    router, load = Router(routing=SMALL), randn(8).int().zero_()
    calls = [
        {"hidden_states": randn(2048, 64, seed=seed), "gate_weight": randn(8, 64, seed=seed)}
        for seed in range(32)
    ]
    wanted = [router.route(**call) for call in calls]

    def route(call):
        call = {**call, "expert_load": load}
        return router.route(**{name: t.numpy() if numpy else t for name, t in call.items()})

    with ThreadPoolExecutor(4) as pool:
        for found, alone in zip(pool.map(route, calls), wanted, strict=True):
            assert_same(found, alone)
    assert load.sum() == 32 * 2048 * 2
