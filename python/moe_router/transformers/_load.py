"""How many tokens each expert got, and the forms in which others read that."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router.transformers._configs import Configs
from moe_router.transformers._heat_map import heat_map
from moe_router.transformers._places import stack_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(eq=False)
class ExpertLoad:
    """The load of each layer's experts, without padding. Loads add up with `+`."""

    counts: dict[str, Tensor] = field(default_factory=dict)
    """By the router module's name: the tokens of each expert, as int64."""

    @property
    def imbalance(self) -> dict[str, float]:
        """By router: the hottest expert's load over the mean. Routers without load are left out."""
        return {
            name: int(counts.max()) * len(counts) / int(counts.sum())
            for name, counts in self.counts.items()
            if counts.any()
        }

    def __add__(self, other: ExpertLoad) -> ExpertLoad:
        if not isinstance(other, ExpertLoad):
            return NotImplemented
        total = ExpertLoad(dict(self.counts))
        for name, counts in other.counts.items():
            total._add(name, counts)
        return total

    def __repr__(self) -> str:
        worst = max(self.imbalance.values(), default=1)
        return f"<ExpertLoad of {len(self.counts)} routers, imbalance up to {worst:.2f}>"

    def plot(self) -> Figure:
        """A heat map of layers by experts. It needs the extra `plot`."""
        self._check_not_empty()
        try:
            rows = {str(layer): counts for layer, counts in self._by_layer().items()}
        except UnsupportedError:
            rows = {repr(name)[1:-1]: counts for name, counts in self.counts.items()}
        return heat_map({label: counts.cpu().numpy() for label, counts in rows.items()})

    def save_for_sglang(self, path: str | os.PathLike[str], model: Any) -> None:
        """For SGLang's `--init-expert-location`, from which kt-kernel takes its frequencies too.

        `model`, or its config, gives the dense layers, which have a row of zeros there.
        """
        _check_suffix(path, ".pt")
        layers, config = self._by_layer(), getattr(model, "config", model)
        described = Configs().describe(config, min(layers))
        facts, num_experts = described["model"], described["config"]["routing"]["num_experts"]
        counts = _stacked(layers)
        if list(layers) != facts["moe_layers"] or counts.shape[1] != num_experts:
            raise InvalidArgumentError(
                f"the load is of {counts.shape[1]} experts in the layers {list(layers)}, and the "
                f"model has {num_experts} in {facts['moe_layers']}"
            )
        # LongCat's last ids are of experts that compute nothing, and so are not placed.
        placed = getattr(config.get_text_config(), "n_routed_experts", None) or num_experts
        table = counts.new_zeros(1, facts["num_layers"], placed)
        table[0, list(layers)] = counts[:, :placed]
        torch.save({"logical_count": table}, path)

    def save_for_vllm(self, path: str | os.PathLike[str]) -> None:
        """For the `--counts` of vLLM's placement planner. All tokens are filed under decode."""
        _check_suffix(path, ".npz")
        layers = self._by_layer()
        counts = _stacked(layers).numpy()
        np.savez(
            path, layer_ids=list(layers), counts_decode=counts, counts_prefill=np.zeros_like(counts)
        )

    def _add(self, name: str, counts: Tensor) -> None:
        if (earlier := self.counts.get(name)) is not None:
            if len(earlier) != len(counts):
                raise InvalidArgumentError(
                    f"{name!r} has {len(earlier)} experts in one load and {len(counts)} in another"
                )
            counts = counts + earlier.to(counts.device)
        self.counts[name] = counts

    def _check_not_empty(self) -> None:
        if not any(counts.any() for counts in self.counts.values()):
            raise InvalidArgumentError("this load is empty: no token was counted")

    def _by_layer(self) -> dict[int, Tensor]:
        self._check_not_empty()
        stacks = sorted(set(map(stack_of, self.counts)))
        if len(stacks) != 1 or stacks[0].split(".").count("*") != 1:
            raise UnsupportedError(
                f"the engines read one router for each layer, and this load is of {stacks}: "
                "keep only the language model's in load.counts"
            )
        at = stacks[0].split(".").index("*")
        return dict(sorted((int(name.split(".")[at]), each) for name, each in self.counts.items()))


def count_ids(ids: Tensor, counted: Tensor, num_experts: int) -> Tensor:
    """Of the tokens that `counted` marks. Unlike bincount it does not wait for a GPU."""
    ones = counted[..., None].expand_as(ids).flatten().long()
    return ones.new_zeros(num_experts).index_add_(0, ids.flatten().clamp(min=0), ones)


def _stacked(layers: dict[int, Tensor]) -> Tensor:
    if len(sizes := set(map(len, layers.values()))) != 1:
        raise UnsupportedError(
            f"the engines read one number of experts, and these layers have {sorted(sizes)}"
        )
    return torch.stack([counts.cpu() for counts in layers.values()])


def _check_suffix(path: str | os.PathLike[str], suffix: str) -> None:
    if not os.fspath(path).endswith(suffix):
        raise InvalidArgumentError(
            f"the path is {path}, and the engine wants it to end in {suffix}"
        )
