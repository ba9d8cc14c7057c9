"""Where a patched router gets its experts: from its own logits, or from a tape."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moe_router import Router, _emit
from moe_router.transformers._recompute import Ledger, backward_pass, ids_of_forward_pass

_I64_IDS = _emit.options(torch.int64, None)


class Tape(Protocol):
    """What records or replays routes."""

    backward_pass: int
    """The one in which its block began. A call in any other is a recomputation."""

    def pick(self, site: Any, logits: Tensor, tensors: dict[str, Any]) -> tuple[Tensor, Tensor]: ...


class Picker:
    """The part of a Site that turns logits into weights and ids."""

    module: Any
    router: Router
    tape: Tape | None = None

    def pick(self, logits: Tensor, **tensors: Any) -> tuple[Tensor, Tensor]:
        tape = self.tape
        if tape is None and (is_compiling() or not Ledger.any_made or backward_pass() == -1):
            # Past Router.route, whose checks of its options cost a sixth of a router at decode.
            tensors["logits"] = logits
            return self.router._call("route", tensors, _I64_IDS, _emit.WEIGHTS_AND_IDS)
        if len(logits) == 0:
            return self.route(logits, tensors)
        if backward_pass() != (-1 if tape is None else tape.backward_pass):
            return self.route(logits, tensors, ids_of_forward_pass(self.module))
        return self.route(logits, tensors) if tape is None else tape.pick(self, logits, tensors)

    def route(
        self, logits: Tensor, tensors: dict[str, Any], forced_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if forced_ids is not None:
            tensors = {"forced_ids": forced_ids, "expert_scale": tensors.get("expert_scale")}
        weights, ids = self.router.route(logits, ids_dtype=torch.int64, **tensors)
        return weights, ids
