"""One model with and without us, timed in alternating turns, which cancel a machine's drift."""

from __future__ import annotations

import copy
import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache

from moe_router import UnsupportedError
from moe_router.transformers._experts import NAME
from moe_router.transformers._patch import patch, unpatch

OURS = "moe-router"
_PROMPT = 32
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def load(source: str, dtype: str, against: list[str], routing_only: bool) -> dict[str, Any]:
    """By name. They share their weights, unless ours are packed and transformers' are not."""

    def read(implementation: str | None) -> Any:
        return AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, experts_implementation=implementation
        )

    def sharing_weights(model: Any, implementation: str) -> Any:
        twin = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        unpatch(twin)
        if twin._can_set_experts_implementation() or implementation == "eager":
            twin.set_experts_implementation(implementation)
        return twin

    ours = read(None if routing_only else NAME)
    is_packed = not routing_only and getattr(ours, "is_quantized", False)
    stock = read(None) if is_packed and against else ours
    models = {name: sharing_weights(stock, name) for name in against}
    if routing_only:
        ours = sharing_weights(stock, against[0])
    patched = patch(ours, experts=not routing_only)
    if not patched.taken and not patched.experts_taken:
        raise UnsupportedError(
            f"no layer of {source} is served: {next(iter(patched.left.values()))}"
        )
    return models | {OURS: ours}


@dataclass(frozen=True)
class Decode:
    """Each sequence goes on through its own part of the text, so every model gets the same."""

    text: Tensor
    tokens_per_turn: int
    rounds: int

    def start(self, model: Any) -> Callable[[], object]:
        tokens = _windows(self.text, self.tokens_per_turn, _PROMPT + self.rounds + 1)
        output = model(tokens[:, :_PROMPT], use_cache=True, logits_to_keep=1)
        steps = iter(tokens[:, _PROMPT:].split(1, 1))
        cache = next(each for each in output.values() if isinstance(each, Cache))
        name = next(x for x in _CACHE_ARGUMENTS if x in inspect.signature(model.forward).parameters)
        return lambda: model(next(steps), use_cache=True, **{name: cache})


@dataclass(frozen=True)
class Prefill:
    text: Tensor
    tokens_per_turn: int
    rounds: int

    def start(self, model: Any) -> Callable[[], object]:
        tokens = _windows(self.text, 1, self.tokens_per_turn)
        return lambda: model(tokens, use_cache=True, logits_to_keep=1)


def time_in_turns(
    task: Decode | Prefill, models: dict[str, Any], after_round: Callable[[], object]
) -> dict[str, Any]:
    """The first round warms up, and each begins with the next model."""
    turns = [(name, task.start(model)) for name, model in models.items()]
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for at in range(task.rounds + 1):
        for name, turn in turns[at % len(turns) :] + turns[: at % len(turns)]:
            start = time.perf_counter()
            turn()
            if at > 0:
                seconds[name].append(time.perf_counter() - start)
        after_round()
    rates = {name: task.tokens_per_turn / float(np.median(x)) for name, x in seconds.items()}
    result: dict[str, Any] = {"tokens_per_second": rates}
    if stock := [name for name in models if name != OURS]:
        best = result["best_stock"] = max(stock, key=rates.__getitem__)
        gains = np.divide(seconds[best], seconds[OURS])
        result["speedup_quartiles"] = np.quantile(gains, [0.25, 0.5, 0.75]).tolist()
    return result


def perplexity(model: Any, text: Tensor, window: int) -> float:
    losses = [
        torch.nn.functional.cross_entropy(
            model(part[None], use_cache=False).logits[0, :-1].float(), part[1:], reduction="none"
        )
        for part in text.split(max(window, 2))
    ]
    return float(torch.cat(losses).mean().exp())


def _windows(text: Tensor, count: int, length: int) -> Tensor:
    """Spread over the text, which repeats if it is too short."""
    starts = torch.arange(count)[:, None] * len(text) // count
    return text[(starts + torch.arange(length)) % len(text)]
