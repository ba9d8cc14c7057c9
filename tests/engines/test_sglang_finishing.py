"""The steps after the pick: padding, placement, packed ids, per-rank slots, capture and record."""

from types import SimpleNamespace

import pytest
import torch
from engine_support import EXPERTS, TOKENS, TOP_K, batch, bias, compiled_graphs, every, since
from sglang.srt import runtime_context
from sglang.srt.eplb import expert_distribution
from sglang.srt.eplb.expert_location_dispatch import ExpertLocationDispatchInfo
from sglang.srt.layers.moe import route_quant_handoff, topk
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
from sglang.srt.state_capturer import routed_experts
from sglang_support import GROUPS, compare, make_config, native_select

from moe_router._engines import sglang_release

# Before, SGLang takes these steps only on a GPU.
pytestmark = [pytest.mark.usefixtures("sglang_worker"), since("sglang", 0, 5, 23)]

UNPADDED = torch.tensor(30)


def placement(algorithm, rank_invariant=True):
    """Every expert has moved, and the first eight have a replica."""
    places = torch.arange(EXPERTS).roll(5)
    replicas = torch.where(torch.arange(EXPERTS) < 8, EXPERTS + torch.arange(EXPERTS), -1)
    table = torch.stack([places, replicas], 1)
    counts = (table >= 0).sum(1)
    return ExpertLocationDispatchInfo(algorithm, places, table, counts, EXPERTS + 8, rank_invariant)


@pytest.fixture
def own_steps(monkeypatch):
    """Has an entry for each time that SGLang took the steps itself."""
    calls, steps = [], topk._post_process_topk_ids
    monkeypatch.setattr(topk, "_post_process_topk_ids", lambda **kw: calls.append(1) or steps(**kw))
    return calls


@pytest.fixture
def observed():
    """The ids of the unpadded rows that reach the capturer and the recorder."""
    seen = {"captured": [], "recorded": []}

    class Observer(expert_distribution.ExpertDistributionRecorder):
        def capture(self, layer_id, topk_indices):
            seen["captured"].append((layer_id, topk_indices[:UNPADDED].sort().values.tolist()))

        def on_select_experts(self, topk_ids):
            seen["recorded"].append(topk_ids.sort().values.tolist())

    usual = expert_distribution.get_global_expert_distribution_recorder()
    expert_distribution.set_global_expert_distribution_recorder(Observer())
    routed_experts.set_global_experts_capturer(Observer())
    yield seen
    expert_distribution.set_global_expert_distribution_recorder(usual)
    routed_experts.set_global_experts_capturer(None)


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("algorithm", [None, "static", "dynamic"])
def test_one_call_pads_and_places_as_sglang_does(shared, algorithm, our_calls, own_steps, observed):
    ours = compare(
        make_config(biased=True, shared=shared, routed_scaling_factor=2.5, **GROUPS),
        layer_id=7,
        expert_location_dispatch_info=algorithm and placement(algorithm),
        num_token_non_padded=UNPADDED,
    )
    assert (ours.topk_ids[30:] == -1).all() and (ours.topk_ids[:30] >= 0).all()
    # Once for the comparison, and once more for the layer that we only pick for.
    assert len(our_calls) == 1 and len(own_steps) == (2 if shared and algorithm else 1)
    assert all(len(ids) == 2 and ids[0] == ids[1] for ids in observed.values())


def test_a_layer_can_keep_its_routes_from_the_capturer(observed):
    compare(make_config(allow_routed_experts_capture=False))
    assert not observed["captured"]


def test_a_batch_of_one_reaches_every_replica():
    config, logits = make_config(top_k=1), torch.eye(1, EXPERTS)
    info = placement("dynamic", rank_invariant=False)
    torch.manual_seed(0)
    ids = {
        topk.select_experts(logits, logits, config, expert_location_dispatch_info=info)[1].item()
        for _ in range(20)
    }
    assert ids == set(info.partial_logical_to_all_physical_map[0].tolist())


@pytest.fixture
def rank_2_of_4(monkeypatch):
    ranks = SimpleNamespace(moe_ep_size=4, moe_ep_rank=2)
    monkeypatch.setattr(topk, "get_parallel", lambda: ranks)
    monkeypatch.setattr("moe_router._engines.sglang_release.parallel", lambda: ranks)
    with runtime_context.get_flags().moe.override(a2a_backend=MoeA2ABackend.DEEPEP):
        yield


@pytest.mark.parametrize(
    "flags", list(every(shared=(1, 2), apply_routed_scaling_factor_on_output=(False, True)))
)
def test_one_call_lays_out_the_shared_slots_per_rank(
    flags, rank_2_of_4, our_calls, own_steps, observed
):
    config, shared = (
        make_config(True, routed_scaling_factor=2.5, **GROUPS, **flags),
        flags["shared"],
    )
    ids = compare(config).topk_ids
    assert (ids[:, TOP_K] == 2 * (16 + shared) + 16).all() and ids.shape[1] == TOP_K + shared
    assert len(our_calls) == len(own_steps) == 1
    assert observed["captured"][0] == observed["captured"][1]


def test_sglang_lays_out_the_shared_slots_of_a_placed_layer(rank_2_of_4, our_calls):
    config = make_config(biased=True, shared=1, routed_scaling_factor=2.5, **GROUPS)
    compare(config, expert_location_dispatch_info=placement("static"))
    assert our_calls[0].routing["num_fused_shared_experts"] == 0


def test_packed_ids_are_those_of_sglangs_triton_router(our_calls):
    from sglang.kernels.ops.moe.moe_fused_gate import moe_fused_gate

    config = make_config(
        biased=True,
        scoring_func="sqrtsoftplus",
        fused_gate_packed_ids=True,
        runner_backend=MoeRunnerBackend.FLASHINFER_MXFP4,
    )
    ours = topk.select_experts(*batch(), config, num_token_non_padded=UNPADDED)
    packed = torch.empty(TOKENS, TOP_K, dtype=torch.int32)
    moe_fused_gate(
        *(batch()[1], bias(), TOP_K),
        scoring_func="sqrtsoftplus",
        num_token_non_padded=UNPADDED.int(),
        packed_out=packed,
    )
    # The interpreter truncates to bf16, where a GPU rounds.
    assert (ours.packed_topk_ids - packed).abs().max() <= 1 and len(our_calls) == 1


def test_a_placed_and_padded_layer_compiles_into_one_graph():
    config = make_config(biased=True, **GROUPS)
    options = {
        "num_token_non_padded": UNPADDED,
        "expert_location_dispatch_info": placement("static"),
    }
    eager = compare(config, **options)
    (_,), (ours,) = compiled_graphs(
        lambda *x: topk.select_experts(*x, config, **options), [batch()]
    )
    assert torch.equal(ours.topk_ids, eager.topk_ids)


def test_a_call_that_sglang_fuses_with_quantizing_stays_with_it(our_calls, caplog):
    config = make_config(biased=True, **GROUPS)
    route_quant_handoff.stage(batch()[0])
    try:
        ours = topk.select_experts(*batch(), config)
    finally:
        route_quant_handoff.clear()
    assert torch.equal(ours.topk_ids, native_select(*batch(), config).topk_ids)
    assert not our_calls and "also quantizes" in caplog.text


@since("sglang", 1, 0, 1)
@pytest.mark.parametrize("biased", [True, False])
def test_data_parallel_padding_stays_with_the_router_that_masks_it(
    biased, our_calls, own_steps, monkeypatch, caplog
):
    monkeypatch.setattr(sglang_release, "_ON_CUDA", True)
    monkeypatch.setattr(topk, "_resolve_dp_real_rows", lambda: torch.tensor([3, 5]))
    topk.select_experts(*batch(), make_config(biased=biased, **GROUPS))
    assert own_steps and bool(our_calls) != biased
    assert ("data-parallel ranks' padding" in caplog.text) == biased
