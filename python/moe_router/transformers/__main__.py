"""Times a model on this CPU with and without moe-router, and compares their perplexity."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm  # type: ignore[import-untyped]
from transformers import AutoTokenizer

from moe_router import RouterError
from moe_router.transformers import _compare


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m moe_router.transformers", description=__doc__)
    add = parser.add_argument
    add("model", help="a folder, or a name on the Hugging Face Hub")
    add("--dtype", default="auto", choices=["auto", "bfloat16", "float16", "float32"])
    add("--threads", type=_positive, help="by default torch's, one for each core")
    add("--rounds", type=_positive, default=30, help="turns at decode; prefill gets a quarter")
    add("--batch", type=_positive, default=16, help="sequences in the second decode task")
    add("--prefill", type=_positive, default=512, help="tokens in the prefill task")
    add("--routing-only", action="store_true", help="leave the experts to transformers")
    add(
        "--against",
        nargs="*",
        default=["grouped_mm", "eager"],
        choices=["grouped_mm", "eager", "batched_mm"],
        help="transformers' experts implementations; give none if the model fits only packed",
    )
    add("--text", type=Path, default=Path(__file__).with_name("_sample.txt"), help="a UTF-8 file")
    add("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(arguments)
    if options.routing_only and not options.against:
        parser.error("--routing-only needs an implementation for --against")
    return options


def _measure(options: argparse.Namespace) -> dict[str, Any]:
    if options.threads:
        torch.set_num_threads(options.threads)
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    if len(tokens) < 2:
        raise ValueError(f"{options.text} has {len(tokens)} tokens, wanted at least 2")
    models = _compare.load(options.model, options.dtype, options.against, options.routing_only)
    tasks: dict[str, _compare.Decode | _compare.Prefill] = {
        "decode, 1 sequence": _compare.Decode(tokens, 1, options.rounds),
        f"decode, {options.batch} at once": _compare.Decode(tokens, options.batch, options.rounds),
        f"prefill of {options.prefill}": _compare.Prefill(
            tokens, options.prefill, -(-options.rounds // 4)
        ),
    }
    steps = sum(task.rounds + 1 for task in tasks.values()) + 1
    report: dict[str, Any] = {"tasks": {}}
    with tqdm(total=steps, unit="round", leave=False) as progress:
        for name, task in tasks.items():
            progress.set_description(name)
            report["tasks"][name] = _compare.time_in_turns(task, models, progress.update)
        progress.set_description("perplexity")
        report["perplexity"] = {
            name: _compare.perplexity(model, tokens, options.prefill)
            for name, model in models.items()
        }
    dtype = str(models[_compare.OURS].dtype).removeprefix("torch.")
    return {"model": options.model, "dtype": dtype, "threads": torch.get_num_threads(), **report}


def _print(report: dict[str, Any]) -> None:
    print(f"{report['model']} in {report['dtype']}, threads: {report['threads']}\n")
    names = list(report["perplexity"])
    print(f"{'tokens a second':<20}", *(f"{name:>11}" for name in names), end="")
    print("   times the best stock (quartiles)" if len(names) > 1 else "")
    for task, result in report["tasks"].items():
        print(f"{task:<20}", *(f"{x:11.1f}" for x in result["tokens_per_second"].values()), end="")
        gain = "   {1:.2f} ({0:.2f} to {2:.2f})"
        print(gain.format(*result["speedup_quartiles"]) if len(names) > 1 else "")
    print(f"{'perplexity':<20}", *(f"{x:11.3f}" for x in report["perplexity"].values()))


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    try:
        with torch.no_grad():
            report = _measure(options)
    except (OSError, RouterError, ValueError) as error:
        sys.exit(f"moe-router: {error}")
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)


if __name__ == "__main__":
    main()
