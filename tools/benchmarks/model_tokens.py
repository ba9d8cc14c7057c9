"""Times one transformers model patched, and with each of transformers' experts implementations.

python tools/benchmarks/model_tokens.py [MODEL] [--dtype bfloat16] [--compiled] [--tasks generate,prefill]
"""

import argparse
import copy
import functools
import json
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

from moe_router.transformers import patch
from timing import Times, cpu_name, in_turns, median_us, ratio

PROMPT = "A mixture-of-experts layer sends each token to a few of its experts, because"
PATCHED = "patched"
MOST_TOKENS = 4096


def variants(model: Any, implementations: list[str]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Copies that share the weights, and the names of the routers."""
    models = {}
    for name in (*implementations, PATCHED):
        models[name] = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        if name != PATCHED:
            models[name].set_experts_implementation(name)
    return models, patch(models[PATCHED]).taken


def compiled_decoding() -> dict[str, Any]:
    """Options with which `generate` compiles its decode step, as it does unasked on a GPU."""
    config = CompileConfig(mode="default", fullgraph=True)
    config._compile_all_devices = True  # type: ignore[assignment]
    return {"cache_implementation": "static", "compile_config": config}


class Relay:
    """A streamer that stops its `generate` after each token, until the others have had a turn."""

    def __init__(self, clock: Callable[[], float], mine: Any, following: Any) -> None:
        self._clock, self._mine, self._following = clock, mine, following
        self._seconds = 0.0

    def time(self, generate: Callable[["Relay"], None]) -> float:
        self._start()
        try:
            generate(self)
            return self._seconds + self._clock()
        finally:
            self._following.release(MOST_TOKENS)  # so that none waits for one that failed

    def put(self, _tokens: object) -> None:
        self._seconds += self._clock()
        self._following.release()
        self._start()

    def end(self) -> None:
        pass

    def _start(self) -> None:
        self._mine.acquire()
        self._seconds -= self._clock()


def token_by_token(
    contenders: dict[str, Callable[[Relay], None]], rounds: int, clock: Callable[[], float]
) -> Times:
    """Whole generations that take turns at every token, after one round to warm up.

    A shared machine's speed drifts by more than the gain within one generation.
    """
    times: Times = {name: [] for name in contenders}
    with ThreadPoolExecutor(len(contenders)) as pool:
        for round_ in range(rounds + 1):
            batons = [threading.Semaphore(0) for _ in contenders]
            relays = map(functools.partial(Relay, clock), batons, [*batons[1:], batons[0]])
            running = pool.map(Relay.time, relays, contenders.values())
            batons[round_ % len(batons)].release()
            for name, seconds in zip(contenders, running, strict=True):
                times[name].append(seconds)
    return {name: each[1:] for name, each in times.items()}


def summary(times: Times) -> dict[str, Any]:
    medians = median_us(times)
    best = min((name for name in times if name != PATCHED), key=medians.__getitem__)
    gains = [theirs / ours for theirs, ours in zip(times[best], times[PATCHED], strict=True)]
    low, _, high = statistics.quantiles(gains, n=4)
    return {
        "median_us": {name: round(each, 1) for name, each in medians.items()},
        "best_unpatched": best,
        "speedup": round(ratio(times, best, PATCHED), 3),
        "speedup_quartiles": [round(low, 3), round(high, 3)],
    }


def time_routers(
    models: dict[str, Any], names: tuple[str, ...], rounds: int, token: torch.Tensor
) -> Times:
    """A router's call within a decode step, where it finds the caches cold."""
    stamps: list[float] = []

    def stamp(*_call: object) -> None:
        stamps.append(time.perf_counter())

    times: Times = {name: [] for name in models}
    for model in models.values():
        for name in names:
            model.get_submodule(name).register_forward_pre_hook(stamp)
            model.get_submodule(name).register_forward_hook(stamp)
    for _ in range(rounds):
        for name, model in models.items():
            stamps.clear()
            model(token)
            spans = (end - start for start, end in zip(stamps[::2], stamps[1::2], strict=True))
            times[name].append(statistics.median(spans))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--compiled", action="store_true", help="the generate task's decode step")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=24, help="new tokens in each turn")
    parser.add_argument("--prefill", type=int, default=128, help="tokens in the prefill task")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tasks", default="generate,prefill,routers")
    parser.add_argument(
        "--against", default="grouped_mm,eager", help="or batched_mm; on a CPU auto is grouped_mm"
    )
    options = parser.parse_args()
    if options.compiled and options.tasks != "generate":
        parser.error("--compiled applies to --tasks generate alone")

    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    loaded = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    models, routers = variants(loaded, options.against.split(","))
    prompt = AutoTokenizer.from_pretrained(options.model)(PROMPT, return_tensors="pt")
    long_prompt = prompt.input_ids.repeat(1, options.prefill)[:, : options.prefill]
    generated: dict[str, torch.Tensor] = {}
    inputs = {**prompt, **(compiled_decoding() if options.compiled else {})}

    def generate(name: str, relay: Relay) -> None:
        count = options.tokens
        generated[name] = models[name].generate(
            **inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count, streamer=relay
        )

    def prefill(name: str) -> None:
        models[name](long_prompt, logits_to_keep=1)

    def each_model(task: Callable[..., None]) -> dict[str, Any]:
        return {name: functools.partial(task, name) for name in models}

    # One thread's CPU time leaves out whatever else the machine runs.
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    tasks = {
        "generate": lambda: token_by_token(each_model(generate), options.rounds, clock),
        "prefill": lambda: in_turns(each_model(prefill), options.rounds, clock, seconds=0),
        "routers": lambda: time_routers(
            models, routers, 3 * options.rounds, prompt.input_ids[:, :1]
        ),
    }
    results = {task: summary(tasks[task]()) for task in options.tasks.split(",")}
    same = {name: torch.equal(tokens, generated[PATCHED]) for name, tokens in generated.items()}
    report = {"options": vars(options), "cpu": cpu_name(), **results, "same_tokens": same}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
