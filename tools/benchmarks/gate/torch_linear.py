"""Times the gate alone beside torch's linear, in f32, eagerly and on one thread."""

import itertools

import torch

from moe_router import Router
from timing import cpu_name, in_turns, ratio

SHAPES = [(256, 7168), (128, 2048)]
BATCHES = [1, 16, 256, 4096]
LAYERS = 60


def time_over_torch(router: Router, layers: list[torch.Tensor], tokens: int) -> float:
    hidden = torch.randn(tokens, layers[0].shape[1])
    weights = itertools.cycle(layers)
    torch.testing.assert_close(
        router.logits(hidden, gate_weight=layers[0]), hidden @ layers[0].T, atol=1e-4, rtol=0
    )
    times = in_turns(
        {
            "ours": lambda: router.logits(hidden, gate_weight=next(weights)),
            "torch": lambda: torch.nn.functional.linear(hidden, next(weights)),
        },
        rounds=11,
    )
    return ratio(times, "ours", "torch")


def main() -> None:
    torch.set_num_threads(1)
    print(f"{cpu_name()}, torch {torch.__version__}: our time over torch's\n")
    print("| E × H |", *(f"T = {tokens} |" for tokens in BATCHES))
    print("|---|" + "--:|" * len(BATCHES))
    for experts, hidden_size in SHAPES:
        routing = {"num_experts": experts, "top_k": 1, "scoring_func": "none", "renormalize": False}
        router = Router({"routing": routing, "backend": "cpu_generic"})
        first = torch.randn(experts, hidden_size) / hidden_size**0.5
        layers = [first.clone() for _ in range(LAYERS)]
        cells = (f"{time_over_torch(router, layers, tokens):.2f} |" for tokens in BATCHES)
        print(f"| {experts} × {hidden_size} |", *cells)


if __name__ == "__main__":
    main()
