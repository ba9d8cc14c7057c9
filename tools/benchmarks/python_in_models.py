"""What routing from Python costs as models use it, beside plain torch doing the same job.

.venv/bin/python tools/benchmarks/python_in_models.py [direct] [compiled] [training] [gate] [busy]
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from moe_router import Router
from timing import Times, cpu_name, in_turns, median_us, ratio
from torch_router import TorchRouter, torch_router

LAYERS = 12


def both(model: str) -> tuple[dict[str, TorchRouter], int, torch.Tensor | None]:
    """Our router and plain torch's, the number of experts, and the model's bias."""
    router = Router(model)
    experts = router.routing["num_experts"]
    bias = 0.05 * torch.randn(experts) if router.routing["use_correction_bias"] else None

    def ours(logits: torch.Tensor, bias: torch.Tensor | None) -> Any:
        return router.route(logits, correction_bias=bias)

    return {"ours": ours, "torch": torch_router(router.routing)}, experts, bias


def report(title: str, times: Times) -> None:
    ours, theirs = times
    columns = ", ".join(f"{name} {taken:.1f} µs" for name, taken in median_us(times).items())
    print(f"{title}: {columns}; {ratio(times, theirs, ours):.2f} times as fast")


@torch.inference_mode()
def direct() -> None:
    routes, experts, bias = both("deepseek-v3")
    fresh = itertools.cycle(torch.randn(4096, 1, experts).bfloat16().unbind()).__next__
    calls: dict[str, Callable[[], object]] = {
        "ours": lambda: routes["ours"](fresh(), bias),
        "torch": lambda: routes["torch"](fresh(), bias),
    }
    report("deepseek-v3, T = 1, eager", in_turns(calls))
    with torch.device("cpu"):
        report("the same with a default device", in_turns(calls))


def compiled_model(route: TorchRouter, inputs: list[torch.Tensor], bias: Any) -> Callable[[], Any]:
    def model(inputs: list[torch.Tensor]) -> Any:
        return [route(logits, bias) for logits in inputs]

    # With shared code, each model would pay for trying the other models' guards.
    own = types.FunctionType(model.__code__.replace(), globals(), closure=model.__closure__)
    run = torch.compile(own, fullgraph=True)
    return lambda: run(inputs)


@torch.inference_mode()
def compiled() -> None:
    for model in ("deepseek-v3", "minimax-m2", "qwen3-30b-a3b"):
        routes, experts, bias = both(model)
        inputs = [torch.randn(1, experts).bfloat16() for _ in range(LAYERS)]
        models = {
            f"{name} {layers}": compiled_model(route, inputs[:layers], bias)
            for name, route in routes.items()
            for layers in (1, LAYERS)
        }
        times = in_turns(models, clock=time.thread_time)
        added = {
            name: [
                (many - one) / (LAYERS - 1)
                for one, many in zip(times[f"{name} 1"], times[f"{name} {LAYERS}"], strict=True)
            ]
            for name in routes
        }
        report(f"{model}, T = 1, one more compiled layer", added)


def training() -> None:
    routes, experts, bias = both("deepseek-v3")
    logits, incoming = torch.randn(4096, experts).requires_grad_(), torch.randn(4096, 8)

    def step(route: TorchRouter) -> Callable[[], object]:
        return lambda: torch.autograd.grad(route(logits, bias)[0], logits, incoming)

    steps = {name: step(route) for name, route in routes.items()}
    report("deepseek-v3, T = 4096, f32, eager forward and backward", in_turns(steps))


@torch.inference_mode()
def gate() -> None:
    router, layers, width = Router("qwen3-30b-a3b"), 60, 2048
    plain = torch_router(router.routing)
    weights, hidden = torch.randn(layers, 128, width).unbind(), torch.randn(1, width)
    next_weight = itertools.cycle(weights).__next__
    next_gate = itertools.cycle([router.prepare_gate(weight) for weight in weights]).__next__
    calls: dict[str, Callable[[], object]] = {
        "in place": lambda: router.route(hidden_states=hidden, gate_weight=next_weight()),
        "prepared": lambda: router.route(hidden_states=hidden, gate=next_gate()),
        "torch": lambda: plain(torch.nn.functional.linear(hidden, next_weight()), None),
    }
    times = in_turns(calls)
    for ours in ("in place", "prepared"):
        title = f"qwen3-30b-a3b, T = 1, eager gate and top-k, {layers} f32 weights"
        report(title, {name: times[name] for name in (ours, "torch")})


@torch.inference_mode()
def busy() -> None:
    """Two threads beside one, while other processes want every core. Waits show in the mean."""
    routers = {"two threads": Router("deepseek-v3"), "one": Router("deepseek-v3", threads=1)}
    spin = [sys.executable, "-c", "while True: pass"]
    rivals = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    torch.set_num_threads(2)
    try:
        for tokens in (256, 4096):
            logits, bias = torch.randn(tokens, 256), 0.05 * torch.randn(256)
            calls = {
                name: functools.partial(router.route, logits, correction_bias=bias)
                for name, router in routers.items()
            }
            times = in_turns(calls, seconds=0.05)
            means = (f"{name} {1e6 * statistics.mean(each):.0f} µs" for name, each in times.items())
            print(f"deepseek-v3, T = {tokens}, busy machine: {', '.join(means)}")
    finally:
        torch.set_num_threads(1)
        for rival in rivals:
            rival.kill()
            rival.wait()


def main() -> None:
    suites = {suite.__name__: suite for suite in (direct, compiled, training, gate, busy)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="by default, all of them")
    chosen = parser.parse_args().suites or list(suites)
    if unknown := set(chosen) - set(suites):
        parser.error(f"found {', '.join(unknown)}, wanted any of {', '.join(suites)}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{cpu_name()}, torch {torch.__version__}, one thread")
    for name in chosen:
        suites[name]()


if __name__ == "__main__":
    main()
