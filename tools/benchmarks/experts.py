"""Times one layer's experts beside the peers and the machine's limits, and prints a table.

.venv/bin/python tools/benchmarks/experts.py [--formats bf16 mxfp4 ...] [--tokens 1 16 ...]

In an environment with vLLM's CPU build, its fused_experts_cpu takes part too. Each call gets fresh
ids and the next of several copies of the layer, so weights come from memory.
"""

import argparse
import ctypes
import itertools
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from expert_layers import (
    BLOCKS,
    FLOATS,
    PEERS,
    SHAPES,
    Contender,
    Kernel,
    Layer,
    Shape,
    draw_layer,
    ours,
)
from moe_router import Router
from timing import cpu_name, in_turns, ratio

PAST_THE_CACHES = 400 << 20
LIBRARY = Path(__file__).resolve().parents[2] / "build" / "lib" / "libmoer_limits.so"

Batch = tuple[Tensor, Tensor, Tensor]
# By format, then contender: a kernel for each copy of the layer.
Kernels = dict[str, dict[str, list[Kernel]]]


class Limits:
    """Calls that read memory or multiply on every thread, to take turns with the contenders."""

    STEPS = 5_000_000

    def __init__(self, threads: int) -> None:
        self._library = ctypes.CDLL(str(LIBRARY))
        self._library.multiply_add.restype = ctypes.c_double
        self._parts = [torch.ones(PAST_THE_CACHES, dtype=torch.uint8) for _ in range(threads)]
        # Pinned, since the scheduler may leave short bursts of two threads on one core.
        self._threads = [
            ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {core}))
            for core in sorted(os.sched_getaffinity(0))[:threads]
        ]
        self.bytes_read = PAST_THE_CACHES * threads
        self.operations = self.multiply()

    def read(self) -> None:
        def one(part: Tensor) -> None:
            self._library.read_bytes(ctypes.c_void_p(part.data_ptr()), ctypes.c_size_t(len(part)))

        self._on_each_thread(one)

    def multiply(self) -> float:
        def one(_: Tensor) -> float:
            return float(self._library.multiply_add(ctypes.c_int64(self.STEPS), 1))

        return sum(self._on_each_thread(one))

    def _on_each_thread(self, work: Callable[[Tensor], Any]) -> list[Any]:
        pairs = zip(self._threads, self._parts, strict=True)
        return [each.result() for each in [thread.submit(work, part) for thread, part in pairs]]


def draw_batch(shape: Shape, tokens: int) -> Batch:
    weights, ids = torch.rand(tokens, shape.experts).topk(shape.top_k)
    return torch.randn(tokens, shape.hidden), weights / weights.sum(1, keepdim=True), ids.int()


def typed(batch: Batch, name: str) -> Batch:
    return batch[0].to(FLOATS.get(name, torch.bfloat16)), batch[1], batch[2]


def prepare(layer: Layer, contenders: dict[str, Contender]) -> dict[str, list[Kernel]]:
    """Checks each peer's answer against ours. The bound allows for activations in int8."""
    more = int(PAST_THE_CACHES / layer.expert_bytes / layer.shape.experts)
    copies = [layer, *(draw_layer(layer.format, layer.shape) for _ in range(more))]
    made = {name: [*filter(None, map(make, copies))] for name, make in contenders.items()}
    kernels = {name: each for name, each in made.items() if each}
    batch = typed(draw_batch(layer.shape, 5), layer.format)
    wanted = kernels["ours"][0](*batch).float()
    for name, each in kernels.items():
        error = (each[0](*batch).float() - wanted).norm() / wanted.norm()
        if not error < 0.03:
            raise SystemExit(f"{name} is off by {error:.1%} in {layer.format}")
    return kernels


def rotating(kernels: list[Kernel], batches: list[Batch]) -> Callable[[], object]:
    turns = zip(itertools.cycle(kernels), itertools.cycle(batches), strict=False)

    def call() -> object:
        kernel, batch = next(turns)
        return kernel(*batch)

    return call


def measure(
    layers: list[Layer], kernels: Kernels, tokens: int, limits: Limits, rounds: int
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each format's figures. A peer's is how many times as long as ours it takes."""
    shape = layers[0].shape
    batches = [draw_batch(shape, tokens) for _ in range(61 if tokens < 256 else 1)]
    calls = {"read": limits.read, "multiply": limits.multiply} | {
        f"{name} {contender}": rotating(each, [typed(batch, name) for batch in batches])
        for name, contenders in kernels.items()
        for contender, each in contenders.items()
    }
    times = in_turns(calls, rounds * (3 if tokens < 256 else 1))
    touched = statistics.mean(len(ids.unique()) for *_, ids in batches)
    operations = 6 * tokens * shape.top_k * shape.hidden * shape.intermediate
    for layer in layers:
        own = f"{layer.format} ours"
        bytes_read = touched * layer.expert_bytes
        figures = {
            "ms": 1e3 * statistics.median(times[own]),
            "of bandwidth": ratio(times, "read", own) * bytes_read / limits.bytes_read,
            "of peak": ratio(times, "multiply", own) * operations / limits.operations,
        }
        if "bf16" in kernels and layer.format != "bf16":
            figures["our bf16"] = ratio(times, "bf16 ours", own)
        for peer in list(kernels[layer.format])[1:]:
            figures[peer] = ratio(times, f"{layer.format} {peer}", own)
        yield layer.format, figures


def main(peers: dict[str, Contender]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every_core = len(os.sched_getaffinity(0))
    parser.add_argument("--models", nargs="+", default=[*SHAPES], help="or E,k,H,I")
    parser.add_argument(
        "--formats", nargs="+", default=["bf16", "fp8", "mxfp4"], choices=[*FLOATS, *BLOCKS]
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 2048])
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, every_core}))
    parser.add_argument("--peers", nargs="*", default=[*peers], choices=[*peers])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-isa", help="set torch's limits too: see docs/performance.md")
    options = parser.parse_args()
    peers = {name: peers[name] for name in options.peers}
    held = {"backend_options": {"max_isa": options.max_isa}} if options.max_isa else {}
    router = Router("mixtral-8x7b", **held)
    contenders = {"ours": ours(router), **peers}
    limits = {threads: Limits(threads) for threads in options.threads}

    print(f"{cpu_name()}, {router.info['backend']['name']}, torch {torch.__version__}\n")
    for threads, each in limits.items():
        times = in_turns({"read": each.read, "multiply": each.multiply}, 9)
        read, multiply = map(statistics.median, times.values())
        print(
            f"{threads} thread(s): {each.bytes_read / read / 1e9:.0f} GB/s, "
            f"{each.operations / multiply / 1e9:.0f} GFLOP/s\n"
        )
    columns = ["ms", "of bandwidth", "of peak", "our bf16", *peers]
    print("| model | threads | T | format | " + " | ".join(columns) + " |")
    print("|---|--:|--:|---|" + "--:|" * len(columns))
    gathered: dict[tuple[str, str], list[float]] = defaultdict(list)
    for model in options.models:
        shape = SHAPES.get(model) or Shape(*map(int, model.split(",")))
        layers = [draw_layer(name, shape) for name in options.formats]
        kernels = {layer.format: prepare(layer, contenders) for layer in layers}
        for threads, tokens in itertools.product(options.threads, options.tokens):
            torch.set_num_threads(threads)
            for name, figures in measure(layers, kernels, tokens, limits[threads], options.rounds):
                cells = (f"{figures[each]:.2f}" if each in figures else "" for each in columns)
                print(
                    f"| {model} | {threads} | {tokens} | {name} | {' | '.join(cells)} |", flush=True
                )
                for peer in peers.keys() & figures.keys():
                    gathered[name, peer].append(figures[peer])
        del layers, kernels
    print()
    for (name, peer), ratios in sorted(gathered.items()):
        mean = statistics.geometric_mean(ratios)
        print(f"{name} beside {peer}: {mean:.2f} in the geometric mean, {min(ratios):.2f} at least")


if __name__ == "__main__":
    with torch.inference_mode():
        main(PEERS)
