"""A model's gate_scale, by which it multiplies its gate's output."""

from typing import Any

from moe_router._errors import InvalidArgumentError


def scaled(array: Any, scale: float) -> Any:
    """A gate's weight or bias times `scale`, in f32. Any other input is left to the checks."""
    name = str(getattr(array, "dtype", None))
    is_torch, dtype = name.startswith("torch."), name.removeprefix("torch.")
    if scale == 1 or dtype not in ("float32", "bfloat16", "float16", ">f4", ">f2"):
        return array
    return (array.float() if is_torch else array.astype("float32")) * scale


class ScaledModel(dict[str, Any]):
    """`info["model"]` without gate_scale: a caller who multiplied by it would scale twice."""

    def __missing__(self, key: str) -> Any:
        if key != "gate_scale":
            raise KeyError(key)
        raise InvalidArgumentError(
            "the router multiplies a gate by gate_scale itself, so pass the model's weight as it "
            'is. For logits that you compute, the factor is router.config["gate_scale"]'
        )
