"""What vLLM's routing flags mean. Each of its router classes heeds a different part of them."""

from typing import Any, NamedTuple

from moe_router._engines.routers import AITER, Custom, Rule, group_settings, plain_settings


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
    shared_gate: bool = False
    first_shared_id: int = 0
    masks_padding: bool = False
    custom: Custom | None = None
    image_bias: bool = False
    zero_expert_type: str | None = None
    aiter: bool = False

    def rule(self) -> Rule | str:
        if obstacle := self._obstacle():
            return obstacle
        if self.custom is not None:
            routing = plain_settings(self.num_experts, self.top_k) | dict(self.custom.settings)
            return Rule(routing, (*self.custom.uses, *self._uses()), optional=True)
        optional = self.shared_gate or self.image_bias or self.zero_expert_type is not None
        return Rule(self._routing(), self._uses(), optional)

    def _routing(self) -> dict[str, Any]:
        routing = {
            "num_experts": self.num_experts,
            "top_k": self.top_k,
            "scoring_func": self.scoring_func,
            "renormalize": self.renormalize,
            "use_correction_bias": self.biased or self.image_bias,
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
        if self.shared_gate:
            routing["shared_weight_func"] = "sigmoid"
        if self.zero_expert_type is not None:
            routing["padding_id"] = 0
        return routing

    def _uses(self) -> tuple[str, ...]:
        uses = ["token_ids", "token_to_experts"] if self.hashed else []
        if self.image_bias:
            uses += ["bias_index", "image_bias"]
        if self.zero_expert_type is not None:
            uses += ["expert_map", "dropped_weight"]
        if self.masks_padding:
            uses += ["padding_mask", "i64_ids"]
        return tuple(uses)

    def _is_plain_softmax_on_cpu(self) -> bool:
        """That branch of CPURouter reads neither the factor nor the bias."""
        return self.kind == "CPURouter" and not self.grouped and self.scoring_func == "softmax"

    def _obstacle(self) -> str | None:
        if self.aiter and not self.shared_gate:
            return AITER
        if self.custom is not None:
            return None
        if self.zero_expert_type not in (None, "identity"):
            return f"its zero experts are of type {self.zero_expert_type}, wanted identity"
        if self.biased and self._is_plain_softmax_on_cpu():
            return "vLLM's CPU softmax ignores the layer's correction bias"
        if self.hashed or self.image_bias:
            if self.grouped or self.scoring_func != "sqrtsoftplus":
                return "vLLM reads a token table or an image bias only with ungrouped sqrtsoftplus"
            if not (self.hashed or self.biased):
                return "it has a bias for images and none for text"
        if self.kind == "GroupedTopKRouter":
            if self.shared_slots:
                return "only AITER writes fused shared experts after grouped routing"
            if self.num_experts <= (self.num_expert_group or 1):
                return "vLLM drops groups of one expert, and some other settings with them"
        return None
