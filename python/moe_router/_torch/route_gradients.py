"""The gradients of route and of the gate: which slots count, and the gate's two products."""

import dataclasses
import functools
import json

import torch

from moe_router import _open
from moe_router._torch import weighing
from moe_router._torch.call import Call
from moe_router._torch.rule import Rule, Tensors, only, rows

# With these, a slot that took part in the sum may still end up empty.
_EMPTYING = ("logical_to_physical", "expert_map")
_PLACING = (
    "logical_to_physical",
    "replica_count",
    "replica_offset",
    "num_valid_tokens",
    "padding_mask",
)


class Logits(Rule):
    def save(self, call: Call, tensors: Tensors) -> Tensors:
        return _save_gate(tensors)

    def backward(self, call: Call, saved: Tensors, incoming: Tensors, wanted: set[str]) -> Tensors:
        return _through_gate(rows(incoming["logits_out"]), saved, wanted)


class Route(Rule):
    def extend(self, call: Call) -> Call:
        needed = ["logits_out"] if "hidden_states" in call.inputs else []
        if _may_empty(call) or _routing(call.settings)["padding_id"] != -1:
            needed.append("logical_ids")
        more = [name for name in needed if name not in call.outputs]
        return dataclasses.replace(call, outputs=(*call.outputs, *more)).allowing(*more)

    def save(self, call: Call, tensors: Tensors) -> Tensors:
        routing = _routing(call.settings)
        saved = {
            "logits": tensors["logits_out" if "hidden_states" in tensors else "logits"],
            "ids": tensors["logical_ids" if "logical_ids" in tensors else "ids"],
            **only(tensors, "expert_scale"),
            **_save_gate(tensors),
        }
        if "hidden_states" in tensors:
            saved |= _save_padding(tensors)
        if _may_empty(call):
            saved["filled"] = _find_filled(call, tensors, mapped=True)
            if "dropped_weight" in call.outputs:
                saved["placed"] = _find_filled(call, tensors, mapped=False)
        elif routing["shared_weight_func"] != "constant":
            saved["filled"] = tensors["ids"] >= routing["num_physical_experts"]
            saved["filled"][..., : routing["top_k"]] = True  # `ids` tells of these
        return saved

    def backward(self, call: Call, saved: Tensors, incoming: Tensors, wanted: set[str]) -> Tensors:
        of_slots = _of_slots(saved, incoming)
        found: Tensors = {}
        if of_slots is not None:
            routing = _routing(call.settings)
            picks = weighing.Picks(
                ids=rows(saved["ids"])[:, : routing["top_k"]],
                may_repeat="forced_ids" in call.inputs or "token_ids" in call.inputs,
            )
            logits, scale = rows(saved["logits"]), saved.get("expert_scale")
            found = weighing.backward(routing, logits, picks, of_slots, scale, wanted)
        if "hidden_states" not in call.inputs:
            return found
        parts = [*only(found, "logits").values(), *map(rows, only(incoming, "logits_out").values())]
        if not parts:
            return found
        return found | _through_gate(functools.reduce(torch.add, parts), saved, wanted)


@functools.cache
def _routing(settings: str) -> weighing.Routing:
    """Every setting, also those that came after a saved graph was made."""
    return dict(json.loads(_open.parse(settings).describe())["config"]["routing"])


def _may_empty(call: Call) -> bool:
    return any(name in call.inputs for name in _EMPTYING)


def _find_filled(call: Call, tensors: Tensors, mapped: bool) -> torch.Tensor:
    """Which slots hold an expert, with or without expert_map.

    An id of 0 or a weight of 0 does not tell. So the same ids are routed again from logits that
    weigh every slot above 0.
    """
    logits = tensors["logits_out" if "hidden_states" in tensors else "logits"]
    inputs = {
        "logits": torch.ones_like(logits, dtype=torch.bfloat16),
        "forced_ids": tensors["logical_ids"],
        **only(tensors, *_PLACING, *(["expert_map"] if mapped else [])),
    }
    outputs = ("weights", "ids", *only(tensors, "packed"))  # packed narrows the map's range
    probe = Call("route", call.settings, tuple(inputs), {}, outputs).allowing("forced_ids")
    return probe.run(list(inputs.values()))[0] != 0


def _of_slots(saved: Tensors, incoming: Tensors) -> torch.Tensor | None:
    """The gradient of each slot's weight before placement and the map could empty it."""
    gradient = incoming.get("weights")
    if gradient is not None and "filled" in saved:
        gradient = torch.where(saved["filled"], gradient, 0)
    if "dropped_weight" in incoming:
        dropped = saved["placed"] & ~saved["filled"]
        of_dropped = incoming["dropped_weight"].unsqueeze(-1)
        gradient = torch.where(dropped, of_dropped, 0 if gradient is None else gradient)
    return None if gradient is None else rows(gradient)


def _save_gate(tensors: Tensors) -> Tensors:
    """Each factor serves the other's gradient, so a frozen gate keeps no hidden states."""
    if "hidden_states" not in tensors:
        return {}
    trains = tensors["gate_weight"].requires_grad
    return only(tensors, "gate_weight", *(["hidden_states"] if trains else []))


def _save_padding(tensors: Tensors) -> Tensors:
    """A new mask, [T, 1], since the caller may fill theirs for the next batch before backward."""
    if "padding_mask" in tensors:
        return {"padded": tensors["padding_mask"].reshape(-1, 1).clone()}
    if "num_valid_tokens" not in tensors:
        return {}
    ids = rows(tensors["ids"])
    tokens = torch.arange(ids.shape[0], device=ids.device)
    return {"padded": (tokens >= tensors["num_valid_tokens"].reshape(1)).unsqueeze(1)}


def _through_gate(of_logits: torch.Tensor, saved: Tensors, wanted: set[str]) -> Tensors:
    def unpadded(values: torch.Tensor) -> torch.Tensor:
        # Padding may hold NaN, which a factor of 0 would not remove.
        return torch.where(saved["padded"], 0, values) if "padded" in saved else values

    of_logits = unpadded(of_logits)
    found = {}
    if "hidden_states" in wanted:
        found["hidden_states"] = of_logits @ saved["gate_weight"].float()
    if "gate_weight" in wanted:
        found["gate_weight"] = of_logits.T @ unpadded(rows(saved["hidden_states"])).float()
    if "gate_bias" in wanted:
        found["gate_bias"] = of_logits.sum(dim=0)
    return found
