"""Routes a transformers model through moe-router, and records, replays and counts its routes.

Importing this also registers the experts implementation `moe_router` with transformers.
"""

from moe_router.transformers._count import count_load
from moe_router.transformers._load import ExpertLoad
from moe_router.transformers._patch import Patch, patch, unpatch
from moe_router.transformers._replay import Drift, record, replay
from moe_router.transformers._routes import Routes

__all__ = [
    "Drift",
    "ExpertLoad",
    "Patch",
    "Routes",
    "count_load",
    "patch",
    "record",
    "replay",
    "unpatch",
]
