"""The experts' load, from a running model and from routes. tests/engines reads what is saved."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router.transformers import ExpertLoad, Routes, count_load, patch, record, replay
from tiny_models import EXPERTS, GATES, TOP_K, loss_of, random_routes, tiny_model, token_ids

pytestmark = pytest.mark.usefixtures("one_thread")

LENGTHS = (7, 2, 5)
MASK = torch.arange(7) >= 7 - torch.tensor(LENGTHS)[:, None]
TOKENS = token_ids(batch=3)


def patched(model_type="minimax_m2", **changes):
    model = tiny_model(model_type, with_head=True, **changes)
    patch(model)
    return model


@pytest.fixture(scope="module")
def model():
    return patched()


def counts_of(routes):
    return {name: ids.flatten().bincount(minlength=EXPERTS) for name, ids in routes.ids.items()}


def test_padded_batches_count_as_their_sequences_do_alone(model):
    wanted = dict.fromkeys(GATES, 0)

    def add(name, ids):
        wanted[name] += 2 * ids.flatten().bincount(minlength=EXPERTS)

    for name in GATES:
        gate = model.get_submodule(name)
        with gate.register_forward_hook(lambda *call, name=name: add(name, call[-1][2])):
            for tokens, mask in zip(TOKENS, MASK, strict=True):
                model(tokens[mask][None])
    with count_load(model) as load:
        with record(model) as routes:
            model(TOKENS, MASK)
        for rows in (slice(2), slice(2, 3)):
            model(TOKENS[rows], MASK[rows])
    torch.testing.assert_close(load.counts, wanted)
    torch.testing.assert_close((routes.count_load() + routes.count_load()).counts, wanted)


def test_what_generate_pads_after_the_end_is_no_load(model):
    ends = torch.arange(2, 12)
    torch.manual_seed(0)
    with count_load(model) as load:
        options = {"eos_token_id": ends.tolist(), "do_sample": True, "max_new_tokens": 12}
        new = model.generate(TOKENS, attention_mask=MASK, **options)[:, 7:-1]
    is_end = torch.isin(new, ends)
    assert (real := (is_end.cumsum(1) == is_end).sum()) < new.numel()
    assert load.counts[GATES[0]].sum() == TOP_K * (MASK.sum() + real)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_counts_the_replayed_experts_and_no_recomputation(reentrant):
    model = patched().train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with replay(model, random_routes()), count_load(model) as load:
        loss_of(model).backward()
    torch.testing.assert_close(load.counts, counts_of(random_routes()))


def test_a_looped_layers_visits_add_up():
    model = patched("inkling2_loop")
    with count_load(model) as load, record(model) as routes:
        model(TOKENS)
    visits = [int(counts.sum()) // (TOP_K * TOKENS.numel()) for counts in load.counts.values()]
    assert sum(visits) == len(routes.ids) > len(visits)
    torch.testing.assert_close(routes.count_load().counts, load.counts)


def test_routers_that_share_the_tokens_by_modality_leave_out_padding():
    model = patched("ernie4_5_vl_moe")
    is_image = (torch.arange(7) == 5).expand(3, 7)
    with count_load(model) as load:
        model.model.language_model(TOKENS, attention_mask=MASK, moe_mm_token_type_ids=is_image)
    found = {".vision_moe." in name: int(each.sum()) // TOP_K for name, each in load.counts.items()}
    assert found == {True: 3, False: sum(LENGTHS) - 3}


def test_bare_ids_need_their_number_of_experts_and_may_get_a_mask():
    routes = Routes({"0.gate": np.array([[[0, 1], [0, 0], [2, 1], [1, 3]]], np.uint8)})
    assert routes.count_load(5).counts["0.gate"].tolist() == [1, 3, 1, 1, 0]
    routes.attention_mask = [[1, 1, 1, 0]]
    assert routes.count_load(5).imbalance == {"0.gate": 2 / (4 / 5)}
    for size, message in {None: "pass it", 2: "outside 0 to 1", 10**12: "wanted 1 to"}.items():
        with pytest.raises(InvalidArgumentError, match=message):
            routes.count_load(size)
    with pytest.raises(InvalidArgumentError, match="5 experts in one load and 6 in another"):
        routes.count_load(5) + routes.count_load(6)
    routes.attention_mask = [[1, 1, 0]]
    with pytest.raises(InvalidArgumentError, match=r"shape \[1, 3\], wanted .* \[1, 4\]"):
        routes.count_load(5)


def test_the_command_agrees(model, tmp_path):
    with record(model) as routes:
        model(TOKENS, MASK)
    routes.save(tmp_path / "routes")
    command = [sys.executable, "-m", "moe_router", "load", tmp_path / "routes", "--json"]
    layers, load = json.loads(subprocess.check_output(command)), routes.count_load()
    assert [each["counts"] for each in layers] == [each.tolist() for each in load.counts.values()]
    assert [each["imbalance"] for each in layers] == pytest.approx(list(load.imbalance.values()))


def test_the_heat_map_shows_each_layers_load_over_its_mean(tmp_path):
    counts = {"h.10.gate": [1, 3], "h.2.gate": [0, 0, 6], "h.11.gate": [0, 0]}
    load = ExpertLoad({name: torch.tensor(each) for name, each in counts.items()})
    axes = load.plot().axes[0]
    assert axes.images[0].get_array().tolist() == [[0, 0, 3], [0.5, 1.5, None], [None] * 3]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["2", "10", "11"]
    load.counts["$\\bad{$\n"] = torch.tensor([1])
    load.plot().savefig(tmp_path / "load.png")


@pytest.mark.parametrize(
    ("model_type", "changes", "layers"),
    [("deepseek_v3", {"first_k_dense_replace": 1}, [1, 2, 3]), ("longcat_flash", {}, None)],
)
def test_the_engines_files_have_their_layers_rows(model_type, changes, layers, tmp_path):
    model = patched(model_type, **changes)
    with torch.inference_mode(), count_load(model) as load:
        model(TOKENS)
    counts, layers = torch.stack(list(load.counts.values())), layers or [*range(len(load.counts))]
    load.save_for_sglang(tmp_path / "load.pt", model)
    (table,) = torch.load(tmp_path / "load.pt", weights_only=True)["logical_count"]
    assert table.shape == (layers[-1] + 1, EXPERTS)
    assert torch.equal(table[layers], counts[:, :EXPERTS])
    assert table.sum() == table[layers].sum()
    load.save_for_vllm(tmp_path / "load.npz")
    with np.load(tmp_path / "load.npz") as file:
        assert file["layer_ids"].tolist() == layers
        assert (file["counts_decode"] + file["counts_prefill"]).tolist() == counts.tolist()


def test_a_load_that_an_engine_would_misread_is_not_saved(model, tmp_path):
    load = random_routes(names=GATES[:3]).count_load(EXPERTS)
    with pytest.raises(InvalidArgumentError, match=r"end in \.pt"):
        load.save_for_sglang(tmp_path / "load.json", model)
    with pytest.raises(InvalidArgumentError, match=r"\[0, 1, 2\], and the model has 12 in"):
        load.save_for_sglang(tmp_path / "load.pt", model.config)
    with pytest.raises(InvalidArgumentError, match="empty"):
        ExpertLoad().save_for_vllm(tmp_path / "load.npz")
    with pytest.raises(UnsupportedError, match="one router for each layer"):
        (load + ExpertLoad({"tower.0.gate": torch.ones(2)})).save_for_vllm(tmp_path / "load.npz")
    assert not list(tmp_path.iterdir())
