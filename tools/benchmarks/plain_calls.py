"""Each operation in plain NumPy and in plain torch, in the fastest of the usual ways."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from torch_router import torch_router


class PlainNumpy:
    """Its router has no groups and no bias."""

    def __init__(self, routing: Mapping[str, Any]) -> None:
        self.num_experts, self.top_k = routing["num_experts"], routing["top_k"]

    def route(self, logits: Any) -> Any:
        ids = np.argpartition(logits, -self.top_k)[:, -self.top_k :]
        picked = np.take_along_axis(logits, ids, 1)
        scores = np.exp(picked - picked.max(1, keepdims=True))
        return scores / scores.sum(1, keepdims=True), ids

    def gate(self, hidden: Any, weight: Any) -> Any:
        return hidden @ weight.T

    def plan(self, ids: Any) -> Any:
        sorted_slots = ids.ravel().astype(np.int16).argsort(kind="stable")  # a radix sort
        slot_rows = np.empty_like(sorted_slots)
        slot_rows[sorted_slots] = np.arange(ids.size)
        ends = np.bincount(ids.ravel(), minlength=self.num_experts).cumsum()
        return sorted_slots, slot_rows.reshape(ids.shape), ends

    def permute(self, hidden: Any, sorted_slots: Any) -> Any:
        return hidden.take(sorted_slots // self.top_k, 0)

    def combine(self, rows: Any, weights: Any, slot_rows: Any) -> Any:
        return (weights[:, None] @ rows.take(slot_rows, 0))[:, 0]

    def experts(self, hidden: Any, weights: Any, ids: Any, gate_up: Any, down: Any) -> Any:
        output = np.zeros_like(hidden)
        for expert in np.unique(ids):
            tokens, slots = np.nonzero(ids == expert)
            gate, up = np.split(hidden[tokens] @ gate_up[expert].T, 2, 1)
            active = gate / (1 + np.exp(-gate)) * up * weights[tokens, slots, None]
            output[tokens] += active @ down[expert].T
        return output


class PlainTorch:
    def __init__(self, routing: Mapping[str, Any]) -> None:
        self.num_experts, self.top_k = routing["num_experts"], routing["top_k"]
        self._route = torch_router(routing)

    def route(self, logits: Any) -> Any:
        return self._route(logits, None)

    def gate(self, hidden: Any, weight: Any) -> Any:
        return functional.linear(hidden, weight)

    def plan(self, ids: Any) -> Any:
        experts, sorted_slots = ids.flatten().sort(stable=True)
        slot_rows = torch.empty_like(sorted_slots)
        slot_rows[sorted_slots] = torch.arange(ids.numel())
        counts = experts.float().histc(self.num_experts, 0, self.num_experts - 1)
        return sorted_slots, slot_rows.view(ids.shape), counts.cumsum(0, dtype=torch.int32)

    def permute(self, hidden: Any, sorted_slots: Any) -> Any:
        return hidden.index_select(0, sorted_slots // self.top_k)

    def combine(self, rows: Any, weights: Any, slot_rows: Any) -> Any:
        # On a CPU this is many times as fast as a gather, a product and a sum, compiled or not.
        weights = weights.to(rows.dtype)
        return functional.embedding_bag(slot_rows, rows, per_sample_weights=weights, mode="sum")

    def experts(self, hidden: Any, weights: Any, ids: Any, gate_up: Any, down: Any) -> Any:
        sorted_slots, slot_rows, ends = self.plan(ids)
        rows = functional.grouped_mm(self.permute(hidden, sorted_slots), gate_up.mT, offs=ends)
        gate, up = rows.chunk(2, -1)
        rows = functional.grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
        return self.combine(rows, weights, slot_rows)
