"""The one log line in which an adapter says which layers it took, and which it left and why."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from moe_router._router import Router

LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def log_layers(logger: logging.Logger, model: str, layers: Mapping[str, Router | str]) -> None:
    """`layers` gives each layer's router, or the reason why it has none."""
    taken, left = defaultdict(list), defaultdict(list)
    for name, outcome in layers.items():
        if isinstance(outcome, str):
            left[outcome].append(name or "the whole model")
        else:
            taken[repr(outcome)].append(name)
    parts = [f"took {_folded(names)} for {router}" for router, names in taken.items()]
    parts += [f"left {_folded(names)}: {reason}" for reason, names in left.items()]
    level = logging.INFO if taken and not left else logging.WARNING
    logger.log(level, "moe-router in %s %s", model, "; ".join(parts) or "found no router to take")


def _folded(names: Iterable[str]) -> str:
    """Such as "layers.{1,2,3}.mlp.gate"."""
    numbers = defaultdict(list)
    for name in names:
        found = LAYER_NUMBER.search(name)
        numbers[LAYER_NUMBER.sub("{#}", name, count=1)].append(found[0] if found else "")
    return ", ".join(pattern.replace("#", ",".join(each)) for pattern, each in numbers.items())
