"""Times each operation from Python, as a ratio to plain NumPy or torch that runs in the same way.

.venv/bin/python tools/benchmarks/python_calls.py [OPERATION ...] [--tokens 1,64] [--threads 1,2]

The layer is Qwen3-30B-A3B's, with the experts as one of four tensor-parallel ranks holds them.
NumPy runs in f32, and torch in bf16 with f32 logits. `stage` is route, plan, permute and combine in
one function. Contenders take turns, after a check that they agree.
"""

import argparse
import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from moe_router import Plan, Projection, Router
from plain_calls import PlainNumpy, PlainTorch
from timing import cpu_name, in_turns, median_us, ratio

MODEL, HIDDEN, INTERMEDIATE = "qwen3-30b-a3b", 2048, 192
OPERATIONS = ("route", "gate", "plan", "permute", "combine", "stage", "experts")
INTERFACES = ("NumPy", "torch", "compiled")
# One repeated input would teach the branch predictor its answer, and keep its weights in cache.
BATCHES = 48
LARGEST_POOL = 4096  # tokens


class Batch(NamedTuple):
    logits: Any
    hidden: Any
    gate_weight: Any
    weights: Any
    ids: Any
    plan: Plan
    rows: Any
    gate_up: Any
    down: Any


Contender = Callable[[Batch], Any]


def contenders(router: Router, plain: PlainNumpy | PlainTorch) -> dict[str, tuple[Contender, ...]]:
    """Ours and the peer. Each gives what is to be compared first."""

    def our_stage(b: Batch) -> Any:
        weights, ids = router.route(b.logits)
        plan = router.plan(ids)
        rows = router.permute(b.hidden, plan)
        return router.combine(rows, weights, plan), rows

    def plain_stage(b: Batch) -> Any:
        weights, ids = plain.route(b.logits)
        sorted_slots, slot_rows, ends = plain.plan(ids)
        rows = plain.permute(b.hidden, sorted_slots)
        return plain.combine(rows, weights, slot_rows), rows, ends  # which the experts would read

    def our_experts(b: Batch) -> Any:
        return router.experts(
            b.hidden,
            b.weights,
            b.ids,
            gate_proj=Projection(b.gate_up[:, :INTERMEDIATE]),
            up_proj=Projection(b.gate_up[:, INTERMEDIATE:]),
            down_proj=Projection(b.down),
        )

    def our_plan(b: Batch) -> Any:
        plan = router.plan(b.ids)
        return plan.sorted_slots, plan.slot_rows, plan.offsets

    return {
        "route": (lambda b: router.route(b.logits), lambda b: plain.route(b.logits)),
        "gate": (
            lambda b: router.logits(b.hidden, gate_weight=b.gate_weight),
            lambda b: plain.gate(b.hidden, b.gate_weight),
        ),
        "plan": (our_plan, lambda b: plain.plan(b.ids)),
        "permute": (
            lambda b: router.permute(b.hidden, b.plan),
            lambda b: plain.permute(b.hidden, b.plan.sorted_slots),
        ),
        "combine": (
            lambda b: router.combine(b.rows, b.weights, b.plan),
            lambda b: plain.combine(b.rows, b.weights, b.plan.slot_rows),
        ),
        "stage": (our_stage, plain_stage),
        "experts": (
            our_experts,
            lambda b: plain.experts(b.hidden, b.weights, b.ids, b.gate_up, b.down),
        ),
    }


def draw_batches(router: Router, tokens: int, experts: list[Any]) -> list[Batch]:
    """Of the library and type of the experts' weights."""
    numpy = not torch.is_tensor(experts[0])
    num_experts = len(experts[0])

    def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Any:
        return torch.randn(shape).numpy() if numpy else torch.randn(shape).to(dtype)

    hidden, batches = randn(tokens, HIDDEN), []
    rows = randn(router.routing["top_k"] * tokens, HIDDEN)
    for _ in range(max(2, min(BATCHES, LARGEST_POOL // tokens))):
        logits, gate_weight = (
            randn(tokens, num_experts, dtype=torch.float32),
            randn(num_experts, HIDDEN),
        )
        weights, ids = router.route(logits)
        batches.append(
            Batch(logits, hidden, gate_weight, weights, ids, router.plan(ids), rows, *experts)
        )
    return batches


def check(operation: str, *results: Any) -> None:
    ours, theirs = (
        torch.as_tensor(each[0] if isinstance(each, tuple) else each).float() for each in results
    )
    if operation == "route":  # the peers' picks come in no order
        ours, theirs = ours.sort().values, theirs.sort().values
    if not (ours - theirs).norm() <= 0.02 * theirs.norm():
        raise SystemExit(f"{operation}: our result differs from the peer's")


def cell(operation: str, pair: tuple[Contender, ...], batches: list[Batch], compiled: bool) -> str:
    if compiled:
        torch.compiler.reset()
        pair = tuple(torch.compile(each, fullgraph=True, dynamic=False) for each in pair)
    ours, theirs = pair
    check(operation, ours(batches[0]), theirs(batches[0]))
    fresh = itertools.cycle(batches).__next__
    times = in_turns({"ours": lambda: ours(fresh()), "theirs": lambda: theirs(fresh())}, rounds=5)
    taken = float(f"{median_us(times)['ours']:.2g}")
    return f"{ratio(times, 'theirs', 'ours'):.1f}× ({taken:,g} µs)"


def rows_of(operations: list[str], sizes: list[int], threads: int) -> Iterator[str]:
    torch.manual_seed(0)
    router = Router(MODEL, threads=threads)
    num_experts = router.routing["num_experts"]
    shapes = (num_experts, 2 * INTERMEDIATE, HIDDEN), (num_experts, HIDDEN, INTERMEDIATE)
    weights = [torch.empty(shape).uniform_(-0.04, 0.04) for shape in shapes]
    for interface in INTERFACES:
        numpy = interface == "NumPy"
        experts = [each.numpy() if numpy else each.bfloat16() for each in weights]
        pairs = contenders(router, (PlainNumpy if numpy else PlainTorch)(router.routing))
        batches = [draw_batches(router, tokens, experts) for tokens in sizes]
        for name in operations:
            cells = (cell(name, pairs[name], each, interface == "compiled") for each in batches)
            yield f"| {threads} | {interface} | {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operations", nargs="*", metavar="OPERATION", help=", ".join(OPERATIONS))
    parser.add_argument("--tokens", default="1,64,2048", help="batch sizes, separated by commas")
    parser.add_argument("--threads", default=f"1,{torch.get_num_threads()}")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.operations) - set(OPERATIONS):
        parser.error(f"no operation is named {', '.join(unknown)}")
    sizes = [int(tokens) for tokens in options.tokens.split(",")]
    if options.child:
        with torch.inference_mode():
            for row in rows_of(options.operations or [*OPERATIONS], sizes, int(options.threads)):
                print(row, flush=True)
        return
    print(f"{cpu_name()}, torch {torch.__version__}: the peer's time over ours, and ours\n")
    print("| threads | interface | operation |", *(f"T = {tokens} |" for tokens in sizes))
    print("|--:|---|---|" + "--:|" * len(sizes), flush=True)
    for threads in dict.fromkeys(options.threads.split(",")):
        # NumPy's BLAS reads these as it loads. By default its threads would spin through our turn.
        environment = os.environ | {
            "OMP_NUM_THREADS": threads,
            "OPENBLAS_NUM_THREADS": threads,
            "OPENBLAS_THREAD_TIMEOUT": "20",
        }
        command = [sys.executable, *sys.argv, "--child", "--threads", threads]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
