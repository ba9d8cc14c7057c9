"""Times selection beside its peers, and rewrites the figures in docs/performance.md.

tools/benchmarks/run builds what this needs, and runs it.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from plot import plot_times
from timing import cpu_name

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "configs/models"
MODELS = sorted(path.stem for path in CONFIGS.glob("*.yaml"))
HEADLINE = ["deepseek-v3", "minimax-m2", "qwen3-30b-a3b"]
BIASED = [
    "deepseek-v3",
    "deepseek-v4-flash",
    "glm-4.7-flash",
    "kimi-k2",
    "minimax-m2",
    "nemotron-3-super",
    "trinity-nano",
]
BATCHES = [1, 64, 4096]
SWEEP = [1, 4, 16, 64, 256, 1024, 4096]
OURS = "moe-router"

# Changes to DeepSeek-V3's settings.
SHAPES = {
    "128 groups, of which 4 stay": "routing.num_expert_group=128",
    "128 groups, of which 64 stay": "routing.num_expert_group=128,routing.topk_group=64",
    "256 groups, of which 128 stay": "routing.num_expert_group=256,routing.topk_group=128",
    "`top_k: 32`": "routing.top_k=32",
    "`top_k: 64`": "routing.top_k=64",
    "`renormalize_epsilon: 0`": "routing.renormalize_epsilon=0",
}


@dataclass(frozen=True)
class Timing:
    suite: str
    model: str
    tokens: int
    input: str
    isa: str
    microseconds: dict[str, float]

    def ratio(self, other: str) -> float:
        """The other's time over ours."""
        return self.microseconds[other] / self.microseconds[OURS]


def measure(suite: str, models: list[str], tokens: list[int], *options: str) -> list[Timing]:
    print(f"timing {suite}", *options, file=sys.stderr)
    command = [ROOT / "build/bin/bench_selection", *options, suite, ",".join(map(str, tokens))]
    configs = [CONFIGS / f"{model}.yaml" for model in models]
    output = subprocess.check_output([*map(str, command + configs)], text=True)
    return [Timing(**json.loads(line)) for line in output.splitlines()]


def where(timings: list[Timing], models: list[str], tokens: int) -> list[Timing]:
    return [timing for timing in timings if timing.model in models and timing.tokens == tokens]


def two_digits(value: float) -> str:
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def times(ratio: float) -> str:
    return f"{ratio:.0f}×" if ratio >= 9.95 else f"{ratio:.1f}×"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def by_batch(rows: dict[str, Callable[[int], str]], batches: list[int] = BATCHES) -> str:
    """A column per batch size. Each row gives its cell for a number of tokens."""
    header = ["", *(f"T = {tokens}" for tokens in batches)]
    return table(header, ([name, *map(cell, batches)] for name, cell in rows.items()))


def each_model(
    timings: list[Timing], cell: Callable[[Timing], str]
) -> dict[str, Callable[[int], str]]:
    def row(model: str) -> Callable[[int], str]:
        return lambda tokens: cell(where(timings, [model], tokens)[0])

    return {model: row(model) for model in HEADLINE}


def mean(timings: list[Timing], models: list[str], other: str) -> Callable[[int], str]:
    return lambda tokens: times(
        statistics.geometric_mean(t.ratio(other) for t in where(timings, models, tokens))
    )


def lowest(timings: list[Timing], other: str) -> Callable[[int], str]:
    def cell(tokens: int) -> str:
        least = min(where(timings, MODELS, tokens), key=lambda timing: timing.ratio(other))
        return f"{times(least.ratio(other))} ({least.model}, {least.suite})"

    return cell


def summary_table(bf16: list[Timing]) -> str:
    def cell(timing: Timing) -> str:
        return f"{two_digits(timing.microseconds[OURS])} µs ({times(timing.ratio('baseline'))})"

    return by_batch(each_model(bf16, cell))


def models_table(bf16: list[Timing], f32: list[Timing]) -> str:
    return by_batch(
        {
            f"{len(BIASED)} biased models, bf16": mean(bf16, BIASED, "baseline"),
            f"all {len(MODELS)} models, bf16": mean(bf16, MODELS, "baseline"),
            f"all {len(MODELS)} models, f32": mean(f32, MODELS, "baseline"),
            "the lowest": lowest(bf16 + f32, "baseline"),
        }
    )


def peer_table(library: Path) -> str:
    batches = [1, 4, 64, 4096]
    bf16, f16, f32 = (
        measure(suite, MODELS, batches, "--peer", str(library)) for suite in ("bf16", "f16", "f32")
    )
    return by_batch(
        each_model(bf16, lambda timing: times(timing.ratio("peer")))
        | {
            f"{len(BIASED)} biased models": mean(bf16, BIASED, "peer"),
            "the lowest of any model and type": lowest(bf16 + f16 + f32, "peer"),
        },
        batches,
    )


def hard_table(timings: list[Timing]) -> str:
    def row(kind: str) -> list[str]:
        costs = {t.model: 1 / t.ratio("usual") for t in timings if t.input == kind}
        worst = max(costs, key=costs.__getitem__)
        return [kind, times(statistics.median(costs.values())), f"{times(costs[worst])} ({worst})"]

    kinds = dict.fromkeys(timing.input for timing in timings)
    return table(["input", "median model", "worst model"], map(row, kinds))


def shapes_table(isa: str) -> str:
    shapes = SHAPES | (
        {"`max_isa: avx2`": "backend_options.max_isa=avx2"} if isa == "avx512" else {}
    )
    options = [word for changes in shapes.values() for word in ("--beside", changes)]
    timings = measure("bf16", ["deepseek-v3"], BATCHES, *options)
    return by_batch(
        {name: mean(timings, ["deepseek-v3"], changes) for name, changes in shapes.items()}
    )


def serving_table() -> str:
    timings = measure("serving", HEADLINE, BATCHES)
    return by_batch(each_model(timings, lambda timing: times(1 / timing.ratio("plain"))))


def threads_table() -> str:
    def cell(timing: Timing) -> str:
        return f"{times(1 / timing.ratio('threads'))} ({times(1 / timing.ratio('apart'))})"

    batches = [256, 1024, 4096]
    return by_batch(each_model(measure("threads", HEADLINE, batches), cell), batches)


def rewrite(page: Path, sections: dict[str, str]) -> None:
    """Replaces what stands between <!-- NAME --> and <!-- end --> on the page."""
    text = page.read_text()
    for name, section in sections.items():
        marked = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, flags=re.S)
        if not marked:
            sys.exit(f"{page} has no <!-- {name} -->")
        text = f"{text[: marked.start(1)]}{section}\n{text[marked.end(1) :]}"
    page.write_text(text)


def plot(bf16: list[Timing], title: str) -> None:
    def lines(model: str) -> dict[str, dict[int, float]]:
        own = [timing for timing in bf16 if timing.model == model]
        return {name: {t.tokens: t.microseconds[name] for t in own} for name in own[0].microseconds}

    plot_times({model: lines(model) for model in HEADLINE}, title, ROOT / "docs/selection.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="the last release's libmoe_router.so")
    peer = parser.parse_args().peer

    others = [model for model in MODELS if model not in HEADLINE]
    bf16 = measure("bf16", HEADLINE, SWEEP, "--baseline")
    bf16 += measure("bf16", others, BATCHES, "--baseline")
    sections = {
        "machine": f"Measured on {cpu_name()}, with `{bf16[0].isa}` code.",
        "summary": summary_table(bf16),
        "models": models_table(bf16, measure("f32", MODELS, BATCHES, "--baseline")),
        "hard": hard_table(measure("hard", MODELS, [1024])),
        "shapes": shapes_table(bf16[0].isa),
        "serving": serving_table(),
        "threads": threads_table(),
    }
    if peer:
        sections["peer"] = peer_table(peer)
    rewrite(ROOT / "docs/performance.md", sections)
    plot(bf16, f"One thread, bf16 logits: {cpu_name()}, {bf16[0].isa}")


if __name__ == "__main__":
    main()
