"""Times selection beside its peers, and rewrites the figures in docs/performance.md.

benchmarks/run builds what this needs, and runs it.
"""

import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import python_calls
from moe_router import Router
from plot import plot_times
from timing import cpu_name

ROOT = Path(__file__).resolve().parents[1]
MODELS = sorted(path.stem for path in python_calls.CONFIGS.glob("*.yaml"))
HEADLINE = ["deepseek-v3", "minimax-m2", "qwen3-30b-a3b"]
BATCHES = [64, 4096]
SWEEP = [1, 4, 16, 64, 256, 1024, 4096]
OURS = "moe-router"


@dataclass(frozen=True)
class Timing:
    model: str
    tokens: int
    isa: str
    microseconds: dict[str, float]

    def ratio(self, other: str) -> float:
        return self.microseconds[other] / self.microseconds[OURS]


def config_of(model: str) -> Path:
    return python_calls.CONFIGS / f"{model}.yaml"


def native(suite: str, models: list[str], tokens: list[int]) -> list[Timing]:
    print(f"timing {suite}", file=sys.stderr)
    command = [ROOT / "build/bin/bench_selection", suite, ",".join(map(str, tokens))]
    output = subprocess.check_output([*map(str, command), *map(config_of, models)], text=True)
    rows = map(json.loads, output.splitlines())
    return [Timing(row["model"], row["tokens"], row["isa"], row["microseconds"]) for row in rows]


def from_python(model: str, tokens: int) -> Timing:
    print(f"timing torch on {model}, T = {tokens}", file=sys.stderr)
    times = python_calls.measure(Router(config_of(model)), tokens, torch.bfloat16, 15, True)
    return Timing(model, tokens, "", {OURS: times.pop("moe_router"), **times})


def where(timings: list[Timing], models: list[str], tokens: list[int]) -> list[Timing]:
    return [timing for timing in timings if timing.model in models and timing.tokens in tokens]


def mean_gain(timings: list[Timing]) -> str:
    return f"{statistics.geometric_mean(timing.ratio('baseline') for timing in timings):.1f}×"


def number(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:#.3g}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def summary_table(bf16: list[Timing], f32: list[Timing]) -> str:
    def row(name: str, timings: list[Timing], tokens: list[int]) -> list[str]:
        every = where(timings, MODELS, tokens)
        least = min(every, key=lambda timing: timing.ratio("baseline"))
        lowest = f"{least.ratio('baseline'):.1f}× ({least.model})"
        return [name, mean_gain(where(timings, HEADLINE, tokens)), mean_gain(every), lowest]

    return table(
        ["", "the three models", f"all {len(MODELS)} models", "lowest"],
        [
            row("bf16, T = 64 and 4096", bf16, BATCHES),
            row("f32, T = 64 and 4096", f32, BATCHES),
            row("bf16, T = 1", bf16, [1]),
        ],
    )


def model_table(bf16: list[Timing], f32: list[Timing]) -> str:
    def row(model: str) -> list[str]:
        own = where(bf16, [model], [1, *BATCHES]) + where(f32, [model], [4096])
        cells = [f"{number(t.microseconds[OURS])} ({t.ratio('baseline'):.1f}×)" for t in own]
        floors = [number(own[2].microseconds[name]) for name in ("scoring", "reading")]
        return [model, *cells, *floors]

    header = ["model", "T = 1", "T = 64", "T = 4096", "f32, T = 4096", "scoring", "reading"]
    return table(header, map(row, MODELS))


def python_table(timings: list[Timing]) -> str:
    def row(t: Timing) -> list[str]:
        ours = [number(t.microseconds[name]) for name in (OURS, "moe_router_compiled")]
        peers = [f"{number(t.microseconds[n])} ({t.ratio(n):.1f}×)" for n in ("eager", "compile")]
        return [t.model, str(t.tokens), *ours, *peers]

    header = ["model", "T", "`Router.route`", "the same, compiled", "eager", "`torch.compile`"]
    return table(header, map(row, timings))


def hard_table(timings: list[Timing]) -> str:
    def row(kind: str) -> list[str]:
        own = [timing for timing in timings if kind in timing.microseconds]
        worst = max(own, key=lambda timing: timing.ratio(kind))
        middle = statistics.median(timing.ratio(kind) for timing in own)
        return [kind, f"{middle:.2f}×", f"{worst.ratio(kind):.2f}× ({worst.model})"]

    kinds = sorted({name for timing in timings for name in timing.microseconds} - {OURS})
    return table(["input", "median model", "worst model"], map(row, kinds))


def sweep_table(timings: list[Timing], cell: Callable[[Timing], str]) -> str:
    tokens = sorted({timing.tokens for timing in timings})
    rows = ([model, *map(cell, where(timings, [model], tokens))] for model in HEADLINE)
    return table(["model", *(f"T = {count}" for count in tokens)], rows)


def added_time(timing: Timing) -> str:
    return f"{timing.ratio('serving') - 1:+.0%}"


def thread_gain(timing: Timing) -> str:
    return f"{1 / timing.ratio('threads'):.2f}× ({1 / timing.ratio('apart'):.1f})"


def rewrite(page: Path, sections: dict[str, str]) -> None:
    """Replaces what stands between <!-- NAME --> and <!-- end --> on the page."""
    pattern = r"(<!-- (\w+) -->\n).*?(<!-- end -->)"
    text = page.read_text()
    page.write_text(re.sub(pattern, lambda m: f"{m[1]}{sections[m[2]]}\n{m[3]}", text, flags=re.S))


def main() -> None:
    torch.set_num_threads(1)
    others = [model for model in MODELS if model not in HEADLINE]
    bf16 = native("bf16", HEADLINE, SWEEP) + native("bf16", others, [1, *BATCHES])
    f32 = native("f32", MODELS, BATCHES)
    python = [from_python(model, tokens) for model in HEADLINE for tokens in [1, *BATCHES]]
    machine = f"{cpu_name()}, `{bf16[0].isa}` code, torch {torch.__version__}"
    sections = {
        "machine": f"Measured on {machine}.",
        "summary": summary_table(bf16, f32),
        "models": model_table(bf16, f32),
        "python": python_table(python),
        "hard": hard_table(native("hard", MODELS, [4096])),
        "serving": sweep_table(native("serving", HEADLINE, [1, *BATCHES]), added_time),
        "threads": sweep_table(native("threads", HEADLINE, SWEEP), thread_gain),
    }
    for page in ("docs/performance.md", "README.md"):
        rewrite(ROOT / page, sections)

    def lines(model: str) -> dict[str, dict[int, float]]:
        sources = dict.fromkeys(("eager", "compile"), python)
        sources |= dict.fromkeys(("baseline", OURS, "scoring", "reading"), bf16)
        return {
            name: {t.tokens: t.microseconds[name] for t in where(timings, [model], SWEEP)}
            for name, timings in sources.items()
        }

    title = f"One thread, bf16 logits: {machine.replace('`', '')}"
    plot_times({model: lines(model) for model in HEADLINE}, title, ROOT / "docs/selection.png")


if __name__ == "__main__":
    main()
