"""SGLang places its experts by a saved load."""

import torch

from moe_router.transformers import ExpertLoad


def test_the_hot_experts_get_the_redundant_places(sglang_worker, minimax_m2, tmp_path):
    from sglang.srt import runtime_context
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.eplb.expert_location import compute_initial_expert_location_metadata

    config, counts = ModelConfig(str(minimax_m2)), torch.ones(2, 16, dtype=torch.int64)
    counts[0, 3] = counts[1, 11] = 100
    load = ExpertLoad({f"model.layers.{layer}.mlp.gate": counts[layer] for layer in range(2)})
    load.save_for_sglang(path := str(tmp_path / "load.pt"), config.hf_config)
    with runtime_context.get_exec().moe.override(
        init_expert_location=path, ep_num_redundant_experts=2
    ):
        placed = compute_initial_expert_location_metadata(config, 0).physical_to_logical_map
    assert [layer.bincount().argmax() for layer in placed] == [3, 11]
