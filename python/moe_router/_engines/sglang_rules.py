"""What SGLang's routing flags mean, from its select_experts and HashTopK."""

from typing import Any, NamedTuple

from moe_router._engines.routers import AITER, Custom, Rule, group_settings, plain_settings

_SEVERAL_SHARED = "SGLang's routers disagree on the ids of several fused shared experts"


class Finish(NamedTuple):
    """The steps after the pick, where our launch does them too. It always pads."""

    physical_experts: int = 0  # 0 without a placement
    packed: bool = False
    shared_scale: float = 1.0


class TopKLayer(NamedTuple):
    device: str
    num_experts: int
    top_k: int  # routed experts only
    shared_slots: int = 0  # those that SGLang's router writes
    per_rank_slots: int = 0  # those that SGLang appends afterwards
    scoring_func: str = "softmax"
    renormalize: bool = True
    biased: bool = False
    bias_by: str = ""  # "token" or "image", if rows differ in their bias
    grouped: bool = False
    num_expert_group: int | None = None
    topk_group: int | None = None
    factor: float | None = None
    factor_in_weights: bool = False
    custom: Custom | None = None
    trtllm_routed: bool = False
    aiter: bool = False
    paths_agree: bool = True
    left: str = ""  # a reason that is already known
    finish: Finish | None = None

    def rule(self) -> Rule | str:
        optional = bool(self.custom or self.bias_by or self.finish)
        return (
            self._obstacle()
            or self._shared_obstacle()
            or Rule(self._routing(), self._uses(), optional)
        )

    def differs_from_sglang(self) -> bool:
        """Its GPU softmax kernel drops the bias, which its torch code and the model apply."""
        return self.biased and self._is_plain_softmax() and self.device != "cpu"

    def _is_plain_softmax(self) -> bool:
        return self.scoring_func == "softmax" and not self.grouped and self.custom is None

    def _routing(self) -> dict[str, Any]:
        factor = 1.0 if self.factor is None else self.factor
        routing = plain_settings(self.num_experts, self.top_k)
        if self.custom is not None:
            routing |= dict(self.custom.settings)
        else:
            routing |= {
                "scoring_func": "sigmoid" if self.grouped and self.biased else self.scoring_func,
                "renormalize": self.renormalize,
                "use_correction_bias": self.biased,
            }
        if self.grouped:
            routing |= group_settings(self.num_expert_group, self.topk_group, biased=self.biased)
        routing["routed_scaling_factor"] = factor if self.factor_in_weights else 1.0
        later_factor = 1.0 if self.factor_in_weights else factor
        if self.finish is None:
            return routing | _shared_settings(self.shared_slots, later_factor)
        if self.finish.physical_experts:
            routing["num_physical_experts"] = self.finish.physical_experts
        slots = self.shared_slots + self.per_rank_slots
        return routing | _shared_settings(slots, later_factor, self.finish.shared_scale)

    def _uses(self) -> tuple[str, ...]:
        uses = list(self.custom.uses) if self.custom else []
        if self.bias_by:
            uses += ["bias_index", "image_bias"] if self.bias_by == "image" else ["bias_index"]
        if self.finish is not None:
            uses.append("num_valid_tokens")
            if self.finish.packed:
                uses.append("packed")
            if self.finish.physical_experts:
                uses += ["logical_ids", "logical_to_physical", "replica_count", "replica_offset"]
            if self.per_rank_slots:
                uses += ["logical_ids", "expert_map"]
        return tuple(uses)

    def _obstacle(self) -> str | None:
        if self.left:
            return self.left
        if self.aiter:
            return AITER
        if (
            self.trtllm_routed
            and self._is_plain_softmax()
            and not (self.renormalize or self.biased)
        ):
            return "flashinfer_trtllm_routed takes raw logits as weights"
        if self.paths_agree:
            return None
        if self.per_rank_slots:
            return "this release renormalizes over a placeholder for each per-rank shared slot"
        if not self.renormalize and (
            self.shared_slots or (self.grouped and self.factor_in_weights)
        ):
            return "this release scales and shares by another rule where it does not renormalize"
        return None

    def _shared_obstacle(self) -> str | None:
        if self.shared_slots == 0:
            return None
        if self.custom is not None:
            return "its routing function knows nothing of the fused shared experts"
        if self.bias_by == "image":
            return None if self.renormalize else "SGLang weighs its shared expert per token"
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

    def rule(self) -> Rule | str:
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
        return Rule(routing, uses=("token_ids", "token_to_experts"))


def _shared_settings(count: int, later_factor: float, scale: float = 1.0) -> dict[str, Any]:
    # A factor that SGLang applies later scales the shared slots too, so their weight cancels it.
    weight = scale / (later_factor or 1.0)
    return {"num_fused_shared_experts": count, "shared_expert_weight": weight} if count else {}
