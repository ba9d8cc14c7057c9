"""vLLM's planner places its experts by a saved load."""

import numpy as np
import pytest
import torch

from moe_router.transformers import ExpertLoad


def test_the_hot_experts_get_the_redundant_places(tmp_path):
    planner = pytest.importorskip("vllm.models.deepseek_v41.amd.expert_placement_plan")
    counts = torch.ones(2, planner.TARGET_EXPERTS, dtype=torch.int64)
    counts[0, 3] = counts[1, 11] = 100
    load = ExpertLoad({f"model.layers.{layer + 1}.mlp.gate": counts[layer] for layer in range(2)})
    load.save_for_vllm(tmp_path / "load.npz")
    planner.main(["--counts", str(tmp_path / "load.npz"), "--out", str(tmp_path / "plan.npz")])
    with np.load(tmp_path / "plan.npz") as plan:
        assert plan["layer_ids"].tolist() == [1, 2]
        assert [np.bincount(layer).argmax() for layer in plan["phys2log"]] == [3, 11]
