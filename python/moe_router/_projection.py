"""The Projection class, and the call of `experts` by names."""

from typing import Any, NamedTuple

from moe_router._errors import InvalidArgumentError


class Projection(NamedTuple):
    """L matrices of N outputs by K inputs, one for each expert, which calls read in place.

    An entry is its element, times its block's scale, times its expert's multiplier.
    docs/experts.md has the formats and layouts.
    """

    weight: Any  # [L, N, K] of a float type or FP8 E4M3, or with `packed` bytes [L, N, K / 2]
    bias: Any = None  # [L, N]
    scales: Any = None  # [L, N / n, K / k], rounded up: of a float type, E4M3, or E8M0 (or uint8)
    block: tuple[int, int] | None = None  # (n, k)
    multiplier: Any = None  # [L], f32
    packed: str | None = None  # "fp4" or "int4", low nibble first


# The arguments `gate_proj`, `up_proj` and `down_proj` of Router.experts.
Projections = tuple[Projection | None, Projection, Projection]
# Its arguments `activation`, `limit`, `up_limit` and `alpha`.
Activation = tuple[str, float | None, float | None, float | None]

_FIELDS = ("weight", "bias", "scales", "multiplier", "packed", "block_n", "block_k")
_NAMES = {
    name: tuple(f"{name}.{field}" for field in _FIELDS)
    for name in ("gate_proj", "up_proj", "down_proj")
}


def run_experts(
    router: Any,
    hidden_states: Any,
    ids: Any,
    weights: Any,
    projections: Projections,
    activation: Activation,
    layout: dict[str, Any],
    expert_map: Any = None,
) -> Any:
    """`layout` has further options, such as those by which the binding splits a fused weight."""
    (gate_proj, up_proj, down_proj), (name, limit, up_limit, alpha) = projections, activation
    inputs = {
        "hidden_states": hidden_states,
        "weights": weights,
        "ids": ids,
        "expert_map": expert_map,
    }
    options: dict[str, Any] = {"activation": name, **layout}
    if gate_proj is not None:
        _add("gate_proj", gate_proj, inputs, options)
    _add("up_proj", up_proj, inputs, options)
    _add("down_proj", down_proj, inputs, options)
    if limit is not None:
        options["limit"] = limit
    if up_limit is not None:
        options["up_limit"] = up_limit
    if alpha is not None:
        options["alpha"] = alpha
    return router._call("experts", inputs, options, {"output": None})[0]


def _add(name: str, given: Projection, inputs: dict[str, Any], options: dict[str, Any]) -> None:
    if not isinstance(given, Projection):
        raise TypeError(f"{name} is of type {type(given).__name__}, wanted a moe_router.Projection")
    if given.weight is None:
        raise TypeError(f"{name}.weight is None, wanted a NumPy array or a torch tensor")
    weight, bias, scales, multiplier, packed, block_n, block_k = _NAMES[name]
    inputs[weight] = given.weight
    if given.bias is not None:
        inputs[bias] = given.bias
    if given.scales is not None:
        inputs[scales] = given.scales
    if given.multiplier is not None:
        inputs[multiplier] = given.multiplier
    if given.packed is not None:
        options[packed] = given.packed
    block = given.block
    if block is not None or given.scales is not None:
        if not isinstance(block, (tuple, list)) or len(block) != 2:
            raise InvalidArgumentError(
                f"{name}.block is {block!r}, wanted (n, k): the outputs and inputs of each scale"
            )
        options[block_n], options[block_k] = block
