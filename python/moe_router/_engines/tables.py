"""Small constant tensors that calls pass.

They are made at the first call. An engine that sleeps discards whatever else was allocated
while it built the model, and restores only parameters and buffers.
"""

from collections.abc import Callable, Iterable

import torch

_made: dict[object, torch.Tensor] = {}


def table(device: torch.device, values: Callable[..., Iterable[int]], *sizes: int) -> torch.Tensor:
    """`values(*sizes)` as an i32 tensor."""
    if torch.compiler.is_compiling():
        return torch.tensor(list(values(*sizes)), dtype=torch.int32, device=device)
    key = device, values, sizes
    if key not in _made:
        _made[key] = torch.tensor(list(values(*sizes)), dtype=torch.int32, device=device)
    return _made[key]


def image_inputs(
    tokens: torch.Tensor, text_bias: torch.Tensor, image_bias: torch.Tensor, first: int, count: int
) -> dict[str, torch.Tensor]:
    """Gives the `count` token ids from `first` on a bias of their own, with no launch."""
    return {
        "correction_bias": text_bias[None],
        "bias_index": tokens,
        "image_bias": image_bias,
        "image_range": table(tokens.device, _bounds, first, count),
    }


def _bounds(first: int, count: int) -> list[int]:
    return [first, first + count]


def ones(count: int) -> list[int]:
    return [1] * count


def real_experts(real: int, all_experts: int) -> list[int]:
    """An expert map that empties the slots of the zero experts, which follow the real ones."""
    return [*range(real), *[-1] * (all_experts - real)]


def rank_major_ids(routed: int, shared: int, ranks: int, rank: int) -> list[int]:
    """An expert map for ranks that each hold their routed experts and then every shared one."""
    local = routed // ranks
    first_shared = rank * (local + shared) + local
    return [
        *(expert + expert // local * shared for expert in range(routed)),
        *range(first_shared, first_shared + shared),
    ]


def local_ids(routed: int, shared: int, ranks: int, rank: int) -> list[int]:
    """An expert map from all experts to those of one rank, which holds every shared one too."""
    local = routed // ranks
    own = [expert % local if expert // local == rank else -1 for expert in range(routed)]
    return [*own, *range(local, local + shared)]
