"""Times a model in vLLM or SGLang on a CPU: stock, with our routing, and with our experts too.

python tools/benchmarks/engines.py {vllm,sglang} [MODEL] [--eager] [--rounds N] [--text FILE]

Run it in the engine's environment. All three live in one process, share their weights and take
turns at every step. vLLM runs three whole engines.
SGLang runs one model without its scheduler, and we swap the parts.
"""

import argparse
import functools
import inspect
import itertools
import json
import math
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Protocol

from moe_router._engines.frames import with_room
from timing import cpu_name, in_turns, median_us, ratio

STOCK, ROUTING, EXPERTS = "stock", "routing", "experts"
PREFILL, CONTEXT, BATCH, SCORED_CHUNKS = 512, 32, 16, 4
Step = Callable[[], object]


class Engine(Protocol):
    def prefill(self, tokens: list[int]) -> None: ...

    def decoder(self, prompts: list[list[int]], steps: int) -> Step:
        """Prefills the prompts. Each call of the result then generates one token for each."""

    def logprobs(self, tokens: list[int]) -> list[float]: ...

    def clear(self) -> None: ...


def start_adapter(engine: str) -> Any:
    """Starts it for routing alone, and gives the settings through which experts are added."""
    from moe_router import _engines

    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        print("replace_experts: false", file=config, flush=True)
        os.environ[_engines.VARIABLE] = config.name
        _engines.start(engine)
    return getattr(_engines, f"{engine}_hooks")._routers


class Vllm:
    def __init__(self, model: str, eager: bool) -> None:
        import vllm

        self._greedy = functools.partial(vllm.SamplingParams, temperature=0, ignore_eos=True)
        self._names, self._running = map(str, itertools.count()), list[str]()
        self._llm = vllm.LLM(
            model,
            dtype="bfloat16",
            enforce_eager=eager,
            max_model_len=2 * PREFILL,
            max_num_batched_tokens=2 * PREFILL,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=1 << 28,
            gpu_memory_utilization=0.1,
        )

    def share_weights(self, stock: "Vllm") -> "Vllm":
        """Two copies of a model differ in speed by up to a tenth, by where their pages lie."""
        ours, theirs = (each._llm.apply_model(lambda model: model)[0] for each in (self, stock))
        for name, module in ours.named_modules():
            if type(getattr(module, "quant_method", None)).__name__ == "MoeRouterMethod":
                continue  # stock vLLM has repacked its experts
            for key, parameter in module.named_parameters(recurse=False):
                parameter.data = theirs.get_submodule(name).get_parameter(key).data
            if hasattr(module, "cpu_linear"):  # which holds a packed weight
                module.cpu_linear = theirs.get_submodule(name).cpu_linear
        return self

    def prefill(self, tokens: list[int]) -> None:
        self._llm.generate([tokens], self._greedy(max_tokens=1), use_tqdm=False)

    def decoder(self, prompts: list[list[int]], steps: int) -> Step:
        engine, settings = self._llm.llm_engine, self._greedy(max_tokens=steps + 2)
        for prompt in prompts:
            self._running.append(next(self._names))
            engine.add_request(self._running[-1], {"prompt_token_ids": prompt}, settings)
        engine.step()
        step: Step = engine.step
        return step

    def logprobs(self, tokens: list[int]) -> list[float]:
        settings = self._greedy(max_tokens=1, prompt_logprobs=0)
        (output,) = self._llm.generate([tokens], settings, use_tqdm=False)
        scored = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
        return [each[token].logprob for token, each in scored]

    def clear(self) -> None:
        self._llm.llm_engine.abort_request(self._running)
        self._running = []


def vllm_engines(model: str, eager: bool) -> dict[str, Engine]:
    """The adapter changes a model only while it is built, so the earlier ones stay as they are."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_DISABLE_COMPILE_CACHE="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
    stock = Vllm(model, eager)
    settings = start_adapter("vllm")
    routing = Vllm(model, eager).share_weights(stock)
    from moe_router._engines import vllm_experts

    settings.replace_experts = True
    vllm_experts.install(settings)
    return {STOCK: stock, ROUTING: routing, EXPERTS: Vllm(model, eager).share_weights(stock)}


class Sglang:
    def __init__(self, runner: Any, parts: list[tuple[Any, str, Any]]) -> None:
        self._runner, self._parts = runner, parts

    def _swap_in(self) -> None:
        for owner, name, part in self._parts:
            vars(owner)[name] = part

    def _extend(self, prompts: list[list[int]], steps: int, *, scored: bool = False) -> Any:
        from sglang.benchmark.model_batch import prepare_synthetic_inputs_for_latency_test

        self._swap_in()
        requests = prepare_synthetic_inputs_for_latency_test(0, 0, prompts, steps + 2)
        for request in requests if scored else ():
            request.return_logprob, request.logprob_start_len = True, 0
        return self._runner.extend(requests)

    def prefill(self, tokens: list[int]) -> None:
        self.clear()
        self._extend([tokens], 0)

    def decoder(self, prompts: list[list[int]], steps: int) -> Step:
        tokens, _, batch = self._extend(prompts, steps)

        def step() -> None:
            nonlocal tokens
            self._swap_in()
            tokens, _ = self._runner.decode(tokens, batch)

        return step

    def logprobs(self, tokens: list[int]) -> list[float]:
        outputs: list[Any] = []
        processor = self._runner.torch_runner.model.logits_processor
        self.clear()
        with processor.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self._extend([tokens], 0, scored=True)
        return list(outputs[0].input_token_logprobs[:-1].tolist())

    def clear(self) -> None:
        self._runner.clear()


def sglang_engines(model: str, _eager: bool) -> dict[str, Engine]:
    os.environ["SGLANG_HOST_IP"] = "127.0.0.1"
    from sglang.benchmark import model_batch
    from sglang.srt.layers.moe import topk
    from sglang.srt.server_args import PortArgs, ServerArgs

    from moe_router._engines import sglang_experts

    settings = start_adapter("sglang")
    arguments = ServerArgs(
        model_path=model,
        dtype="bfloat16",
        device="cpu",
        attention_backend="torch_native",
        max_total_tokens=16 * PREFILL,
        max_running_requests=4 * BATCH,
    )
    arguments.resolve_once()
    ports = PortArgs.init_new(arguments)
    runner = model_batch._load_rank_model(arguments, ports, 0, 0, set_cpu_affinity=False)[0]
    network = runner.torch_runner.model
    layers = list(sglang_experts.layers_of(network).values())
    theirs = [(layer, "quant_method", layer.quant_method) for layer in layers]
    settings.replace_experts = True
    sglang_experts.build_model(settings, lambda: network, None, "cpu")
    ours = [(layer, "quant_method", layer.quant_method) for layer in layers]
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)
    select = topk.select_experts
    return {
        STOCK: Sglang(runner, [*theirs, (topk, "select_experts", inspect.unwrap(select))]),
        ROUTING: Sglang(runner, [*theirs, (topk, "select_experts", select)]),
        EXPERTS: Sglang(runner, [*ours, (topk, "select_experts", select)]),
    }


def compare(steps: dict[str, Step], rounds: int) -> dict[str, Any]:
    times = in_turns(steps, rounds, seconds=0)
    result: dict[str, Any] = {"ms": {n: round(t / 1e3, 2) for n, t in median_us(times).items()}}
    for name in (ROUTING, EXPERTS):
        gains = [theirs / ours for theirs, ours in zip(times[STOCK], times[name], strict=True)]
        low, _, high = statistics.quantiles(gains, n=4)
        speedup = round(ratio(times, STOCK, name), 3)
        result[name] = {"speedup": speedup, "quartiles": [round(low, 3), round(high, 3)]}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--eager", action="store_true", help="don't let vLLM compile the model")
    parser.add_argument("--rounds", type=int, default=7, help="of prefill; decode gets more")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    os.environ.pop("MOE_ROUTER_CONFIG", None)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    import torch
    from transformers import AutoTokenizer

    text = options.text.read_text() if options.text else topics["execmodel"] + topics["objects"]
    tokens = AutoTokenizer.from_pretrained(options.model).encode(text)
    if len(tokens) < SCORED_CHUNKS * PREFILL:
        parser.error(f"the text has {len(tokens)} tokens, wanted {SCORED_CHUNKS * PREFILL}")
    chunks = [tokens[at * PREFILL :][:PREFILL] for at in range(SCORED_CHUNKS)]
    make = vllm_engines if options.engine == "vllm" else sglang_engines
    engines = make(options.model, options.eager)

    report: dict[str, Any] = {"cpu": cpu_name(), "threads": torch.get_num_threads()}
    for batch, rounds in ((1, 12 * options.rounds), (BATCH, 4 * options.rounds)):
        prompts = [tokens[at * CONTEXT :][:CONTEXT] for at in range(batch)]
        steps = {name: engine.decoder(prompts, rounds + 1) for name, engine in engines.items()}
        report[f"decode of {batch}"] = compare(steps, rounds)
        for engine in engines.values():
            engine.clear()
    steps = {name: functools.partial(each.prefill, chunks[0]) for name, each in engines.items()}
    report[f"prefill of {PREFILL}"] = compare(steps, options.rounds)
    report["perplexity"] = {
        name: round(math.exp(-statistics.mean(x for c in chunks for x in engine.logprobs(c))), 4)
        for name, engine in engines.items()
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    # Or any contender, stock too, could lose a fifth by where its Python frames fall.
    with_room(main)
