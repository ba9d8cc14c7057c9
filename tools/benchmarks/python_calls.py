"""Times Router.route from Python beside plain torch: eager beside eager, compiled beside compiled.

.venv/bin/python tools/benchmarks/python_calls.py [CONFIG ...] [--tokens 1,64,4096] [--json]
"""

import argparse
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moe_router import Router
from timing import Times, cpu_name, in_turns, median_us, ratio
from torch_router import TorchRouter, torch_router

CONFIGS = Path(__file__).parents[2] / "configs" / "models"
DEFAULT_CONFIG = CONFIGS / "deepseek-v3.yaml"
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# One repeated input would teach the branch predictor its answer.
POOL_ROWS = 8192
# Ours, and the contender that runs in the same way.
PEERS = {"moe_router": "eager", "moe_router_compiled": "compile"}


def contenders(router: Router, compiled: bool) -> dict[str, TorchRouter]:
    def ours(logits: torch.Tensor, bias: torch.Tensor | None) -> Any:
        return router.route(logits, correction_bias=bias)

    found = {"moe_router": ours, "eager": torch_router(router.routing)}
    if compiled:
        torch.compiler.reset()
        found["compile"] = torch.compile(found["eager"], fullgraph=True, dynamic=False)
        found["moe_router_compiled"] = torch.compile(ours, fullgraph=True, dynamic=False)
    return found


def check(
    routers: dict[str, TorchRouter], batches: list[torch.Tensor], bias: torch.Tensor | None
) -> None:
    """Compares sorted weights, which ties among logits leave alone, and counts a few near-ties."""
    sample = batches[:256]

    def weights(route: TorchRouter) -> torch.Tensor:
        return torch.cat([route(logits, bias)[0].sort(dim=-1).values for logits in sample])

    wanted = weights(routers["eager"])
    for name, route in routers.items():
        agree = torch.isclose(weights(route), wanted, rtol=1e-4, atol=1e-9).all(dim=-1)
        if agree.float().mean() < 0.99:
            raise SystemExit(f"{name} differs from eager torch in {int((~agree).sum())} rows")


def on_fresh_input(
    route: TorchRouter, batches: list[torch.Tensor], bias: torch.Tensor | None
) -> Callable[[], object]:
    fresh = itertools.cycle(batches).__next__
    return lambda: route(fresh(), bias)


@torch.inference_mode()
def measure(router: Router, tokens: int, dtype: torch.dtype, rounds: int, compiled: bool) -> Times:
    torch.manual_seed(0)
    routing = router.routing
    experts = routing["num_experts"]
    batches = [torch.randn(tokens, experts).to(dtype) for _ in range(max(2, POOL_ROWS // tokens))]
    bias = 0.05 * torch.randn(experts) if routing["use_correction_bias"] else None
    routers = contenders(router, compiled)
    check(routers, batches, bias)
    calls = {name: on_fresh_input(route, batches, bias) for name, route in routers.items()}
    return in_turns(calls, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", nargs="*", type=Path, default=[DEFAULT_CONFIG], metavar="CONFIG")
    parser.add_argument("--tokens", default="1,64,4096", help="batch sizes, separated by commas")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    run = {
        "cpu": cpu_name(),
        "torch": torch.__version__,
        "threads": options.threads,
        "dtype": options.dtype,
    }
    if not options.json:
        print(", ".join(f"{key}: {value}" for key, value in run.items()))
    results = []
    for config, tokens in itertools.product(options.configs, map(int, options.tokens.split(","))):
        times = measure(
            Router(config), tokens, DTYPES[options.dtype], options.rounds, not options.no_compile
        )
        taken = median_us(times)
        results.append({"model": config.stem, "tokens": tokens, "microseconds": taken})
        if not options.json:
            pairs = (
                f"{peer} {taken[peer]:.1f} µs, ours {taken[ours]:.1f} "
                f"({ratio(times, peer, ours):.1f} times as fast)"
                for ours, peer in PEERS.items()
                if ours in times
            )
            print(f"{config.stem} T={tokens}: {'; '.join(pairs)}")
    if options.json:
        print(json.dumps({**run, "results": results}, indent=2))


if __name__ == "__main__":
    main()
