"""Refuses SGLang's Ray engine. Its actors load no plugin, so they would serve without us."""

from typing import Any

from sglang.srt.ray.engine import RayEngine

from moe_router._engines import VARIABLE
from moe_router._errors import UnsupportedError


def _refuse(*_: Any, **__: Any) -> None:
    raise UnsupportedError(
        f"{VARIABLE} is set, but SGLang's Ray actors load no plugins, so moe_router would not "
        f"run. Start SGLang without --use-ray and RayEngine, or unset {VARIABLE}"
    )


RayEngine._launch_subprocesses = staticmethod(_refuse)
