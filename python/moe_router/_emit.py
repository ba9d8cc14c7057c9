"""Which outputs a call of route returns."""

from collections.abc import Sequence
from typing import Any

from moe_router import _native
from moe_router._errors import InvalidArgumentError

WEIGHTS_AND_IDS: dict[str, Any] = {"weights": None, "ids": None}

# By the name in `emit`. The C ABI has logits_out beside its input logits.
_EXTRAS = {
    name.removesuffix("_out"): name
    for name, role in _native.TENSORS["route"].items()
    if role != "input" and name not in WEIGHTS_AND_IDS
}
_WANTED = " or ".join(", ".join(_EXTRAS).rsplit(", ", 1))


def outputs(emit: str | Sequence[str], out: Sequence[Any] | None) -> dict[str, Any]:
    """Each output's name in the contract, in order, with the caller's buffer or None."""
    names = ["weights", "ids"]
    for name in emit.split(",") if isinstance(emit, str) and emit else emit:
        if name not in _EXTRAS:
            raise InvalidArgumentError(f"emit names '{name}', wanted {_WANTED}")
        if _EXTRAS[name] in names:
            raise InvalidArgumentError(f"emit names '{name}' twice")
        names.append(_EXTRAS[name])
    if out is None:
        return dict.fromkeys(names)
    if not isinstance(out, (tuple, list)):
        raise TypeError(f"out is of type {type(out).__name__}, wanted a tuple of tensors")
    if len(out) != len(names):
        raise InvalidArgumentError(f"out has {len(out)} entries, wanted one each for {names}")
    return {name: out[at] for at, name in enumerate(names)}


def options(ids_dtype: object, ids: Any) -> dict[str, int]:
    """Route's options. `ids` is the caller's buffer, or None."""
    of_buffer = _name_of(getattr(ids, "dtype", None))
    if ids_dtype is None:
        return {"i64_ids": 1} if of_buffer == "int64" else {}
    name = _name_of(ids_dtype)
    if name not in ("int32", "int64"):
        raise InvalidArgumentError(f"ids_dtype is {name}, wanted int32 or int64")
    if ids is not None and of_buffer != name:
        raise InvalidArgumentError(f"ids_dtype is {name}, but the ids in out are {of_buffer}")
    return {"i64_ids": 1} if name == "int64" else {}


def _name_of(dtype: object) -> str:
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).replace("torch.", "")
