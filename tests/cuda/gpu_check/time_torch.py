"""Times eager torch on gpu_check's benchmarks, by the same method."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

CALLS = 200
REPLAYS = 21
TOP_K = 8


def softmax_route(logits: torch.Tensor, _bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    picked, ids = logits.topk(TOP_K)
    return picked.softmax(-1, dtype=torch.float32), ids


def sigmoid_route(
    logits: torch.Tensor, bias: torch.Tensor, groups: int = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = logits.float().sigmoid()
    keys = scores + bias
    if groups > 1:
        by_group = keys.unflatten(-1, (groups, -1))
        dropped = by_group.topk(2).values.sum(-1).topk(groups // 2, largest=False).indices
        spread = dropped.unsqueeze(-1).expand(-1, -1, by_group.shape[-1])
        keys = by_group.scatter(1, spread, -torch.inf).flatten(1)
    ids = keys.topk(TOP_K).indices
    weights = scores.gather(1, ids)
    return weights / weights.sum(-1, keepdim=True), ids


def microseconds(call: Callable[[], object]) -> float:
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    times = []
    for _ in range(REPLAYS):
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end))
    return 1000 * statistics.median(times) / CALLS


def main() -> None:
    grouped_route = partial(sigmoid_route, groups=8)
    print(f"torch {torch.__version__}, eager, in a replayed graph")
    for model, route, tokens, experts in (
        ("MiniMax-M2", sigmoid_route, 1, 256),
        ("DeepSeek-V3", grouped_route, 1, 256),
        ("Qwen3-30B-A3B", softmax_route, 4096, 128),
        ("MiniMax-M2", sigmoid_route, 8192, 256),
        ("DeepSeek-V3", grouped_route, 8192, 256),
    ):
        logits = torch.randn(tokens, experts, device="cuda", dtype=torch.bfloat16)
        bias = 0.05 * torch.randn(experts, device="cuda")
        print(
            f"{model:14} {tokens:5} x {experts} {microseconds(partial(route, logits, bias)):9.2f}"
        )


if __name__ == "__main__":
    main()
