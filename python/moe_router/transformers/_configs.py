"""What the host library's table of families makes of a model's config."""

from __future__ import annotations

import json
from typing import Any

from moe_router import RouterError, _config


class Configs:
    """Reads each config once, however many layers ask."""

    def __init__(self) -> None:
        self._read: dict[tuple[int, int | None], dict[str, Any] | RouterError] = {}

    def describe(self, config: Any, layer: int | None = None) -> dict[str, Any]:
        """Holds "config" and "model", as `moe-router info` prints them. Raises the refusal."""
        found = self._resolve(config, None)
        if isinstance(found, RouterError) and layer is not None:
            found = self._resolve(config, layer)  # its layers may differ
        if isinstance(found, RouterError):
            raise found
        return found

    def _resolve(self, config: Any, layer: int | None) -> dict[str, Any] | RouterError:
        key = id(config), layer
        if key not in self._read:
            try:
                text = _config.load({"model": config}, {"layer": layer}).describe()
                self._read[key] = json.loads(text)
            except RouterError as refusal:
                self._read[key] = refusal
        return self._read[key]
