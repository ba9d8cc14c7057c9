"""What vLLM's routing flags mean. Each of its router classes heeds a different part of them."""

from typing import Any, NamedTuple

from moe_router._engines.routers import Plan, group_settings


class RouterLayer(NamedTuple):
    kind: str  # the name of vLLM's router class
    device: str
    num_experts: int
    top_k: int
    scoring_func: str = "softmax"
    renormalize: bool = True
    factor: float = 1.0
    biased: bool = False
    grouped: bool = False
    num_expert_group: int | None = None
    topk_group: int | None = None
    hashed: bool = False
    shared_slots: int = 0
    shared_weight: float = 1.0
    first_shared_id: int = 0
    masks_padding: bool = False
    custom_function: bool = False
    image_bias: bool = False
    aiter: bool = False

    def plan(self) -> Plan | str:
        return self._obstacle() or Plan(self._routing(), self._uses())

    def _routing(self) -> dict[str, Any]:
        routing = {
            "num_experts": self.num_experts,
            "top_k": self.top_k,
            "scoring_func": self.scoring_func,
            "renormalize": self.renormalize,
            "use_correction_bias": self.biased,
            "routed_scaling_factor": 1.0 if self._is_plain_softmax_on_cpu() else self.factor,
        }
        if self.grouped:
            routing |= group_settings(self.num_expert_group, self.topk_group, biased=self.biased)
        if self.shared_slots:
            routing |= {
                "num_fused_shared_experts": self.shared_slots,
                "shared_expert_weight": self.shared_weight,
                "num_physical_experts": self.first_shared_id,
            }
        return routing

    def _uses(self) -> tuple[str, ...]:
        table = ("token_ids", "token_to_experts") if self.hashed else ()
        return (*table, "padding_mask", "i64_ids") if self.masks_padding else table

    def _is_plain_softmax_on_cpu(self) -> bool:
        """That branch of CPURouter reads neither the factor nor the bias."""
        return self.kind == "CPURouter" and not self.grouped and self.scoring_func == "softmax"

    def _obstacle(self) -> str | None:
        if self.custom_function:
            return "the model has its own routing function"
        if self.image_bias:
            return "image tokens have a second correction bias"
        if self.aiter:
            return "AITER's routers pad and share by rules of their own"
        if self.biased and self._is_plain_softmax_on_cpu():
            return "vLLM's CPU softmax ignores the layer's correction bias"
        if self.hashed and (self.grouped or self.scoring_func != "sqrtsoftplus"):
            return "vLLM reads a token table only with ungrouped sqrtsoftplus"
        if self.kind == "GroupedTopKRouter":
            if self.shared_slots:
                return "only AITER writes fused shared experts after grouped routing"
            if self.num_experts <= (self.num_expert_group or 1):
                return "vLLM drops groups of one expert, and some other settings with them"
        return None
