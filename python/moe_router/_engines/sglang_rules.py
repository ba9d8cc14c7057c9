"""What SGLang's routing flags mean, from its select_experts and HashTopK."""

from typing import Any, NamedTuple

from moe_router._engines.routers import Plan, group_settings

_AITER = "AITER's routers scale by rules of their own"
_SEVERAL_SHARED = "SGLang's routers disagree on the ids of several fused shared experts"


class TopKLayer(NamedTuple):
    device: str
    num_experts: int
    top_k: int  # routed experts only
    shared_slots: int = 0  # those that the router itself writes
    scoring_func: str = "softmax"
    renormalize: bool = True
    biased: bool = False
    grouped: bool = False
    num_expert_group: int | None = None
    topk_group: int | None = None
    factor: float | None = None
    factor_in_weights: bool = False
    custom_function: bool = False
    bypassed: bool = False
    trtllm_routed: bool = False
    aiter: bool = False
    unknown_flags: str = ""

    def plan(self) -> Plan | str:
        return self._obstacle() or self._shared_obstacle() or Plan(self._routing())

    def _routing(self) -> dict[str, Any]:
        factor = 1.0 if self.factor is None else self.factor
        routing = {
            "num_experts": self.num_experts,
            "top_k": self.top_k,
            "scoring_func": "sigmoid" if self.grouped and self.biased else self.scoring_func,
            "renormalize": self.renormalize,
            "use_correction_bias": self.biased,
            "routed_scaling_factor": factor if self.factor_in_weights else 1.0,
            **_shared_settings(self.shared_slots, 1.0 if self.factor_in_weights else factor),
        }
        if self.grouped:
            routing |= group_settings(self.num_expert_group, self.topk_group, biased=self.biased)
        return routing

    def _obstacle(self) -> str | None:
        if self.unknown_flags:
            return f"it sets {self.unknown_flags}, which this release of moe_router does not know"
        if self.custom_function:
            return "the model has its own routing function"
        if self.bypassed and self.device == "cuda":
            return "its expert kernel routes by itself"
        if self.aiter:
            return _AITER
        if self.grouped or self.scoring_func != "softmax":
            return None
        if self.biased and self.device != "cpu":
            return "SGLang's GPU softmax kernel ignores the layer's correction bias"
        if self.trtllm_routed and not self.renormalize:
            return "flashinfer_trtllm_routed takes raw logits as weights"
        return None

    def _shared_obstacle(self) -> str | None:
        if self.shared_slots == 0:
            return None
        if not self.grouped:
            if self.device == "cuda" and self.scoring_func != "softmax":
                return None
            return "without groups, SGLang writes fused shared experts only in one CUDA kernel"
        if self.shared_slots > 1:
            return _SEVERAL_SHARED
        if not self.biased and self.factor is None:
            return "without a scaling factor, SGLang weighs its shared expert per token"
        return None


class HashLayer(NamedTuple):
    """HashTopK multiplies the factor in by itself, after the part that we replace."""

    device: str
    num_experts: int
    top_k: int
    shared_slots: int
    scoring_func: str
    factor: float

    def plan(self) -> Plan | str:
        renormalize = self.scoring_func != "softmax"
        if self.shared_slots > 1:
            return _SEVERAL_SHARED
        if self.shared_slots and not (renormalize and self.factor):
            return "SGLang weighs its shared expert per token"
        routing = {
            "num_experts": self.num_experts,
            "top_k": self.top_k,
            "scoring_func": self.scoring_func,
            "renormalize": renormalize,
            **_shared_settings(self.shared_slots, self.factor),
        }
        return Plan(routing, uses=("token_ids", "token_to_experts"))


def _shared_settings(count: int, later_factor: float) -> dict[str, Any]:
    # A factor that SGLang applies later scales the shared slots too, so their weight cancels it.
    weight = 1 / (later_factor or 1.0)
    return {"num_fused_shared_experts": count, "shared_expert_weight": weight} if count else {}
