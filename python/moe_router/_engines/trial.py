"""Runs a model's own code beside ours on trial rows, before we take its place."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from moe_router._engines.formulas import CustomLayer, Formula, name_of
from moe_router._engines.routers import Routers
from moe_router._router import Router

_ROWS = 8


def try_formula(
    routers: Routers, formula: Formula, function: Any, layer: CustomLayer, renormalize: bool
) -> str | None:
    """Why the formula cannot stand for the function, if it cannot."""
    router = formula.prepare(routers, layer)
    if isinstance(router, str):
        return router
    original = formula.original(function, layer.top_k, renormalize)
    return run_trial(
        f"its routing function, {name_of(function)},",
        [getattr(*attribute) for attribute in formula.tensors.values()],
        lambda: _same_routes(formula, router, original),
    )


def run_trial(subject: str, tensors: Iterable[Any], agrees: Callable[[], bool]) -> str | None:
    """Calls `agrees` while the model's tensors hold trial values, and says what went wrong."""
    try:
        # Some of these functions compile themselves, which takes seconds.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), _trial_values(tensors):
            return None if agrees() else f"{subject} and ours disagree on trial rows"
    except Exception as error:  # whatever the engine's kernels raise
        cause = str(error).strip().partition("\n")[0]
        return f"{subject} cannot run on trial rows ({type(error).__name__}: {cause})"


def uniform(*shape: int, seed: int = 0) -> torch.Tensor:
    """Values in 0..1, whatever the default device and type, and with the global seed untouched."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


@contextlib.contextmanager
def _trial_values(tensors: Iterable[Any]) -> Iterator[None]:
    """Before loading, parameters hold junk. After it, a bias of zero would prove nothing."""
    saved = [(tensor, tensor.data) for tensor in tensors]
    try:
        for seed, (tensor, data) in enumerate(saved, start=1):
            tensor.data = (0.25 + 0.5 * uniform(*data.shape, seed=seed)).to(data)
        yield
    finally:
        for tensor, data in saved:
            tensor.data = data


def _trial_logits(experts: int) -> torch.Tensor:
    """No two tie. The spread narrows from row to row, which Phi's mask needs to keep an expert."""
    ranks = uniform(_ROWS, experts).argsort().float() / experts
    spreads = torch.logspace(1, -0.5, _ROWS, dtype=torch.float32, device="cpu")
    return 2 - spreads[:, None] * ranks


def _same_routes(formula: Formula, router: Router, original: Callable[..., Any]) -> bool:
    logits = _trial_logits(router.routing["num_experts"]).to(router.device)
    inputs = formula.trial_inputs(logits)
    our_weights, our_ids = _by_id(*formula.route(router, *inputs))
    weights, ids = _by_id(*original(*inputs))
    return torch.equal(our_ids, ids) and torch.allclose(our_weights, weights, rtol=1e-4, atol=0)


def _by_id(weights: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    ids, order = ids.long().sort()
    return weights.float().gather(1, order), ids
