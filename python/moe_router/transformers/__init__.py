"""Routes a loaded transformers model through moe-router, and records and replays its routes.

Importing this also registers the experts implementation `moe_router` with transformers.
"""

from moe_router.transformers._patch import Patch, patch, unpatch
from moe_router.transformers._replay import Drift, record, replay
from moe_router.transformers._routes import Routes

__all__ = ["Drift", "Patch", "Routes", "patch", "record", "replay", "unpatch"]
