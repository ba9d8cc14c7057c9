"""Tokens per second of one transformers model, with its own routers and patched.

python benchmarks/model_tokens.py [MODEL] [--threads N]
"""

import argparse
import contextlib
import json
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_router.transformers import patch
from timing import cpu_name

PROMPT = "A mixture-of-experts layer sends each token to a few of its experts, because"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=24, help="new tokens in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    prompt = AutoTokenizer.from_pretrained(options.model)(PROMPT, return_tensors="pt")
    outputs: dict[str, torch.Tensor] = {}
    times: dict[str, list[float]] = {"unpatched": [], "patched": []}
    for _ in range(options.rounds + 1):  # the first warms up
        for name, samples in times.items():
            with patch(model) if name == "patched" else contextlib.nullcontext():
                start = time.perf_counter()
                outputs[name] = model.generate(
                    **prompt,
                    do_sample=False,
                    min_new_tokens=options.tokens,
                    max_new_tokens=options.tokens,
                )
                samples.append(time.perf_counter() - start)

    rates = {name: [options.tokens / each for each in found[1:]] for name, found in times.items()}
    report = {
        **vars(options),
        "cpu": cpu_name(),
        "same_tokens": torch.equal(outputs["patched"], outputs["unpatched"]),
        "tokens_per_second": {
            name: {"median": statistics.median(each), "least": min(each), "most": max(each)}
            for name, each in rates.items()
        },
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
