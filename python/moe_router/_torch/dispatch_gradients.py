"""The gradients of permute and combine. Each is mostly the other, so no atomic decides a sum."""

import torch
from torch.nn.functional import pad

from moe_router._torch.call import Call
from moe_router._torch.rule import Rule, Tensors, only, rows


class Permute(Rule):
    def save(self, call: Call, tensors: Tensors) -> Tensors:
        return only(tensors, "slot_rows")

    def backward(self, call: Call, saved: Tensors, incoming: Tensors, wanted: set[str]) -> Tensors:
        slot_rows = saved["slot_rows"]
        # One run of all rows: a run of empty slots holds copies of tokens too.
        offsets = torch.arange(2, dtype=torch.int32, device=slot_rows.device)
        inputs = {
            "expert_outputs": incoming["rows"],
            "weights": torch.ones_like(slot_rows, dtype=torch.float32),
            "slot_rows": slot_rows,
            "offsets": offsets * incoming["rows"].shape[0],
        }
        return {"hidden_states": _run("combine", call, inputs, "output")}


class Combine(Rule):
    def save(self, call: Call, tensors: Tensors) -> Tensors:
        return only(tensors, "expert_outputs", "weights", "slot_rows", "offsets")

    def backward(self, call: Call, saved: Tensors, incoming: Tensors, wanted: set[str]) -> Tensors:
        expert_outputs, offsets = saved["expert_outputs"], saved["offsets"]
        slot_rows = rows(saved["slot_rows"])
        num_rows, num_slots = expert_outputs.shape[0], slot_rows.numel()
        # Slots that were not read go to one more row, and rows that were not read to one more slot.
        read = (slot_rows >= offsets[0]) & (slot_rows < offsets[-1]) & (slot_rows < num_rows)
        row_of_slot = torch.where(read, slot_rows, num_rows).flatten().long()
        slots = torch.arange(num_slots, dtype=torch.int32, device=slot_rows.device)
        slot_of_row = slots.new_full((num_rows + 1,), num_slots).scatter(0, row_of_slot, slots)[:-1]

        inputs = {
            "hidden_states": rows(incoming["output"]),
            "sorted_slots": slot_of_row,
            "slot_rows": torch.where(read, slot_rows, -1),  # for the gradient of this gradient
        }
        of_token = _run("permute", call, inputs, "rows")
        found = {}
        if "expert_outputs" in wanted:
            weight_of_row = pad(saved["weights"].flatten().float(), (0, 1))[slot_of_row.long()]
            found["expert_outputs"] = of_token * weight_of_row.unsqueeze(1)
        if "weights" in wanted:
            products = (of_token.float() * expert_outputs).sum(dim=1)
            found["weights"] = pad(products, (0, 1))[row_of_slot]
        return found


def _run(operation: str, like: Call, inputs: Tensors, output: str) -> torch.Tensor:
    call = Call(operation, like.settings, tuple(inputs), {}, (output,)).allowing(operation)
    return call.run(list(inputs.values()))[0]
