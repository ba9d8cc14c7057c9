"""Times eager torch, and the engines' kernels where they are installed, as gpu_check times ours."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from timing import in_turns, median_us

CALLS = 200
REPLAYS = 10  # for each wait, which they hide
TOP_K = 8
HIDDEN = 7168

Work = Callable[[], object]
# A row's name, and what makes its work.
Row = tuple[str, Callable[[], Work]]


class Model(NamedTuple):
    name: str
    experts: int
    scoring: str
    groups: int = 1


MINIMAX = Model("MiniMax-M2", 256, "sigmoid")
DEEPSEEK = Model("DeepSeek-V3", 256, "sigmoid", 8)
QWEN = Model("Qwen3-30B-A3B", 128, "softmax")


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def torch_route(model: Model, logits: torch.Tensor, bias: torch.Tensor) -> object:
    if model.scoring == "softmax":
        picked, ids = logits.topk(TOP_K)
        return picked.softmax(-1, dtype=torch.float32), ids
    scores = logits.float().sigmoid()
    keys = scores + bias
    if model.groups > 1:
        by_group = keys.unflatten(-1, (model.groups, -1))
        dropped = by_group.topk(2).values.sum(-1).topk(model.groups // 2, largest=False).indices
        spread = dropped.unsqueeze(-1).expand(-1, -1, by_group.shape[-1])
        keys = by_group.scatter(1, spread, -torch.inf).flatten(1)
    ids = keys.topk(TOP_K).indices
    weights = scores.gather(1, ids)
    return weights / weights.sum(-1, keepdim=True), ids


def sglang_route(model: Model, logits: torch.Tensor, bias: torch.Tensor) -> object:
    return find("sglang.kernels.ops.moe.moe_fused_gate.moe_fused_gate")(
        logits,
        None if model.scoring == "softmax" else bias,
        TOP_K,
        model.scoring,
        num_expert_group=model.groups,
        topk_group=(model.groups + 1) // 2,
    )


def vllm_route(model: Model, logits: torch.Tensor, bias: torch.Tensor) -> object:
    if model.groups > 1:
        grouped_topk = find("vllm._custom_ops.grouped_topk")
        return grouped_topk(logits, model.groups, model.groups // 2, TOP_K, True, 1.0, bias, 1)
    weights, ids, sources = (
        logits.new_empty(len(logits), TOP_K, dtype=dtype)
        for dtype in (torch.float32, torch.int32, torch.int32)
    )
    return find(f"vllm._custom_ops.topk_{model.scoring}")(
        weights, ids, sources, logits, True, None if model.scoring == "softmax" else bias
    )


ROUTES = {"torch": torch_route, "sglang": sglang_route, "vllm": vllm_route}
GATES = {
    "torch": "torch.nn.functional.linear",
    "sglang": "sglang.kernels.ops.gemm.tiny_gemm.tiny_gemm_bf16",
    "vllm": "vllm.model_executor.kernels.linear.cute_dsl.ll_bf16.ll_bf16_gemm",
}
PLANS = {
    "sglang": "sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size",
    "vllm": "vllm.model_executor.layers.fused_moe.moe_align_block_size",
}


def route(rival: str, model: Model, tokens: int) -> Work:
    bias = 0.05 * randn(model.experts).float()
    return partial(ROUTES[rival], model, randn(tokens, model.experts), bias)


def gate(rival: str, tokens: int) -> Work:
    return partial(find(GATES[rival]), randn(tokens, HIDDEN), randn(DEEPSEEK.experts, HIDDEN))


def plan(rival: str, tokens: int) -> Work:
    ids = torch.randint(256, (tokens, TOP_K), device="cuda", dtype=torch.int32)
    return partial(find(f"{PLANS[rival]}.moe_align_block_size"), ids, 16, 256)


def rows_of(rival: str) -> Iterator[Row]:
    for model, tokens in (
        (MINIMAX, 1),
        (DEEPSEEK, 1),
        (QWEN, 4096),
        (MINIMAX, 8192),
        (DEEPSEEK, 8192),
    ):
        yield f"{model.name}, T = {tokens}", partial(route, rival, model, tokens)
    for tokens in (1, 16, 64, 4096) if rival == "torch" else (1, 16):
        yield f"DeepSeek-V3, gate alone, T = {tokens}", partial(gate, rival, tokens)
    for tokens in (1, 16, 128, 4096) if rival in PLANS else ():
        yield f"plan, 8 of 256, blocks of 16, T = {tokens}", partial(plan, rival, tokens)


def replaying(*works: Work) -> Work:
    for work in works:
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for work in works * CALLS:
            work()

    def replay() -> None:
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()

    return replay


def alone_and_between(work: Work, projection: Work) -> tuple[float, float]:
    """Microseconds per call."""
    contenders = {
        "alone": replaying(work),
        "both": replaying(projection, work),
        "projection": replaying(projection),
    }
    times = {name: us / CALLS / REPLAYS for name, us in median_us(in_turns(contenders)).items()}
    return times["alone"], times["both"] - times["projection"]


def main() -> None:
    projection = partial(torch.nn.functional.linear, randn(16, HIDDEN), randn(4096, HIDDEN))
    print(f"{'':44} {'alone':>8} {'between':>8}")
    for rival in ROUTES:
        if importlib.util.find_spec(rival) is None:
            print(f"SKIPPED {rival}'s kernels: it is not installed")
            continue
        for name, make in rows_of(rival):
            try:
                alone, between = alone_and_between(make(), projection)
            except Exception as error:  # engines move their kernels, and some need certain GPUs
                print(f"SKIPPED {rival}'s {name}: {error!r}")
            else:
                print(f"{name:44} {alone:8.2f} {between:8.2f}  {rival}")


if __name__ == "__main__":
    main()
