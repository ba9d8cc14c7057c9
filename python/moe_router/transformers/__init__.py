"""Routes a loaded transformers model through moe-router, and records and replays its routes."""

from moe_router.transformers._patch import Patch, patch, unpatch
from moe_router.transformers._replay import record, replay
from moe_router.transformers._routes import Routes

__all__ = ["Patch", "Routes", "patch", "record", "replay", "unpatch"]
