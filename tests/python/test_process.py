"""Calls beside the interpreter's exit, a fork, and a gate that is being refreshed."""

import threading

import pytest
import torch

from moe_router import Router
from support import DEEPSEEK, SMALL, run_python

START = """
import os, signal, sys, threading, time
import numpy as np
from moe_router import Router
router = Router(sys.argv[1])
logits, bias = np.zeros((4096, 256), "f4"), np.zeros(256, "f4")
"""


def test_python_exits_while_daemon_threads_route_copy_refresh_and_fail():
    source = """
gate = router.prepare_gate(logits[:256])
def wrong():
    try:
        router.route(logits)
    except ValueError:
        pass
def forever(call):
    while True:
        call()
for call in (
    lambda: router.route(logits, correction_bias=bias),
    lambda: router.route(logits[:, ::-1], correction_bias=bias, emit="expert_load"),
    lambda: router.route(hidden_states=logits, gate=gate, correction_bias=bias),
    lambda: gate.refresh(logits[:256]),
    wrong,
):
    threading.Thread(target=forever, args=(call,), daemon=True).start()
time.sleep(0.1)
"""
    for _ in range(3):
        run_python(START + source, DEEPSEEK)


def test_python_exits_while_daemon_threads_route_torch_tensors_and_exit_functions_need_one():
    source = """
import torch
logits, bias = torch.from_numpy(logits), torch.from_numpy(bias)
def forever(call, *arguments, **keywords):
    def serve():
        while True:
            call(*arguments, **keywords)
            served.set()
    threading.Thread(target=serve, daemon=True).start()
for given in (logits, logits[:1], logits[:256].T, logits[:9].clone().requires_grad_()):
    forever(router.route, given, correction_bias=bias)
forever(router.prepare_gate, logits[:256])
time.sleep(0.2)
"""
    first = """
import atexit, threading
served = threading.Event()
@atexit.register
def last():
    router.route(logits.clone().requires_grad_(), correction_bias=bias)  # through the operator
    served.clear()
    print(served.wait(1.5))
"""
    assert run_python(first + START + source, DEEPSEEK) == "True\n"


def test_a_forked_child_routes_and_refreshes_whatever_the_parents_threads_were_doing():
    source = """
import torch
torch.set_num_threads(2)
logits, bias = torch.randn(4096, 256).add_(1), torch.zeros(256)  # starts torch's threads
gate, done = router.prepare_gate(logits[:256]), threading.Event()
wanted = router.route(logits, correction_bias=bias)[1].numpy()
def serve():
    while not done.is_set():
        router.route(hidden_states=logits[:64], gate=gate, correction_bias=bias)
threading.Thread(target=serve).start()
statuses = []
for _ in range(3):
    time.sleep(0.01)
    if os.fork() == 0:
        signal.alarm(30)
        # Each copy is large enough for torch to use its threads.
        gate.refresh(logits[:256])
        router.prepare_gate(logits[:256].T)
        router.route(logits[:1].expand(4096, 256), correction_bias=bias)
        assert torch.get_num_threads() == 2
        os._exit(int((router.route(logits, correction_bias=bias)[1].numpy() != wanted).any()))
    statuses.append(os.wait()[1])
done.set()
assert statuses == [0, 0, 0], statuses
"""
    run_python(START + source, DEEPSEEK)


@pytest.mark.parametrize("path", ["numpy", "torch", "operator"])
def test_a_call_beside_a_refresh_gets_the_old_gate_or_the_new(path):
    convert = torch.Tensor.numpy if path == "numpy" else torch.clone
    router = Router(routing={**SMALL, "num_experts": 128}, threads=1)
    hidden = convert(torch.ones(64, 2048).requires_grad_(path == "operator"))
    gates = [
        (convert(torch.full((128, 2048), v)), convert(torch.full((128,), v))) for v in (1.0, 2.0)
    ]
    gate, done = router.prepare_gate(*gates[0]), threading.Event()

    def refresh():
        while not done.is_set():
            for weight, bias in gates:
                gate.refresh(weight, bias)

    thread = threading.Thread(target=refresh)
    thread.start()
    seen, calls = set(), 0
    try:
        while calls < 50 or (len(seen) < 2 and calls < 5000):
            logits = router.route(hidden_states=hidden, gate=gate, emit="logits")[2]
            seen.add(tuple(torch.as_tensor(logits).detach().unique().tolist()))
            calls += 1
    finally:
        done.set()
        thread.join()
    assert seen == {(2049,), (4098,)}
