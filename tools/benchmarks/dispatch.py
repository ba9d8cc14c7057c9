"""Times the routing stage without the experts' products, beside transformers' grouped_mm path.

usage: dispatch.py [--compiled]

It prints the tables of docs/dispatch.md. Everything runs on one thread, on bf16 hidden states.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from transformers.integrations import moe

from moe_router import Router
from timing import cpu_name, in_turns, median_us, ratio
from torch_router import torch_router

CONFIGS = Path(__file__).resolve().parents[2] / "configs" / "models"
HIDDEN_SIZES = {"deepseek-v3": 7168, "qwen3-30b-a3b": 2048}
BATCHES = (1, 256, 4096)

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # hidden states, logits, bias
Stage = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def unchanged(rows: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    return rows


def our_stage(router: Router) -> Stage:
    def stage(
        hidden: torch.Tensor, logits: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        weights, ids = router.route(logits, correction_bias=bias)
        plan = router.plan(ids)
        return router.combine(router.permute(hidden, plan), weights, plan)

    return stage


def transformers_stage(router: Router) -> Stage:
    """transformers' own function, which `main` has told to leave its two products out."""
    route = torch_router(router.routing)
    experts: Any = SimpleNamespace(
        num_experts=router.routing["num_experts"],
        act_fn=unchanged,
        up_proj=None,
        down_proj=None,
        has_gate=False,
        has_bias=False,
        has_post_expert_norm=False,
        is_transposed=False,
        _is_expert_parallel=False,
    )

    def stage(
        hidden: torch.Tensor, logits: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        weights, ids = route(logits, bias)
        return moe.grouped_mm_experts_forward(experts, hidden, ids, weights)

    return stage


def inputs_for(router: Router, tokens: int, hidden_size: int) -> Iterator[Inputs]:
    """Fresh logits for each call, so that no branch is learned."""
    experts = router.routing["num_experts"]
    bias = torch.randn(experts) * 0.05 if router.routing["use_correction_bias"] else None
    hidden = torch.randn(tokens, hidden_size).bfloat16()
    return itertools.cycle([(hidden, torch.randn(tokens, experts), bias) for _ in range(16)])


def stage_row(name: str, router: Router, tokens: int, compiled: bool) -> str:
    ours, theirs = our_stage(router), transformers_stage(router)
    if compiled:
        torch.compiler.reset()
        ours, theirs = (torch.compile(each, fullgraph=True) for each in (ours, theirs))
    inputs = inputs_for(router, tokens, HIDDEN_SIZES[name])
    first = next(inputs)
    torch.testing.assert_close(ours(*first), theirs(*first))
    times = in_turns(
        {"ours": lambda: ours(*next(inputs)), "theirs": lambda: theirs(*next(inputs))},
        rounds=5 if tokens > 256 else 15,
    )
    us = median_us(times)
    gain = ratio(times, "theirs", "ours")
    return f"| {name} | {tokens} | {short(us['theirs'])} | {short(us['ours'])} | {gain:.1f}× |"


def parts_row(name: str, router: Router, tokens: int) -> str:
    hidden, logits, bias = next(inputs_for(router, tokens, HIDDEN_SIZES[name]))
    experts = router.routing["num_experts"]
    weights, ids = router.route(logits, correction_bias=bias)
    one_expert = torch.zeros_like(ids)
    plan = router.plan(ids)
    rows = router.permute(hidden, plan)
    spare = rows.clone()

    def sort_and_count() -> object:
        return ids.view(-1).sort(stable=True), ids.view(-1).bincount(minlength=experts)

    times = in_turns(
        {
            "plan": lambda: router.plan(ids),
            "skewed": lambda: router.plan(one_expert),
            "sort": sort_and_count,
            # Both fill new memory, and NumPy asks for huge pages as we do. torch's clone doesn't.
            "permute": lambda: router.permute(hidden, plan),
            "clone": rows.view(torch.int16).numpy().copy,
            "combine": lambda: router.combine(rows, weights, plan),
            "copy": lambda: spare.copy_(rows),
        },
        rounds=7,
    )
    pairs = (("plan", "sort"), ("skewed", "plan"), ("permute", "clone"), ("combine", "copy"))
    return f"| {name} | " + " | ".join(f"{ratio(times, *pair):.2f}" for pair in pairs) + " |"


def short(microseconds: float) -> str:
    return f"{float(f'{microseconds:.2g}'):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiled", action="store_true", help="torch.compile both stages")
    compiled = parser.parse_args().compiled
    torch.set_num_threads(1)
    torch.manual_seed(0)
    routers = {name: Router(CONFIGS / f"{name}.yaml", threads=1) for name in HIDDEN_SIZES}
    print(f"{cpu_name()}, torch {torch.__version__}\n")
    print("| model | T | transformers, µs | ours, µs | gain |\n|---|---|---|---|---|")
    with torch.inference_mode(), mock.patch.object(moe, "_grouped_linear", unchanged):
        for (name, router), tokens in itertools.product(routers.items(), BATCHES):
            print(stage_row(name, router, tokens, compiled), flush=True)
        if compiled:
            return
        print("\n| model | plan / sort | one expert / usual | permute / copy | combine / copy |")
        print("|---|---|---|---|---|")
        for name, router in routers.items():
            print(parts_row(name, router, BATCHES[-1]), flush=True)


if __name__ == "__main__":
    main()
