"""What users stored with each release still works. The scripts in released/ made the samples."""

import pickle
from pathlib import Path

import pytest
import torch

from support import assert_same

SAMPLES = Path(__file__).parent / "released"


@pytest.fixture
def stored():
    return pickle.loads((SAMPLES / "objects.pickle").read_bytes())


def test_pickled_routers_and_gates_give_the_bits_that_they_gave(stored):
    router, gate, numpy_gate, (hidden, _, bias), outputs = stored
    for each in (gate, numpy_gate):
        routed = router.route(hidden_states=hidden, gate=each, correction_bias=bias, emit="logits")
        assert_same(routed, outputs[:3])


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.16 wrote the archive")
@pytest.mark.parametrize("compiled", [False, True])
def test_an_exported_graph_gives_the_bits_that_it_gave_and_follows_its_weight(stored, compiled):
    router, _, _, (hidden, weight, bias), outputs = stored
    layer, load = torch.export.load(SAMPLES / "layer.pt2").module(), torch.zeros(8).int()
    if compiled:
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same(layer(hidden, weight, bias, load), outputs)
    assert load.tolist() == outputs[1].flatten().bincount(minlength=8).tolist()

    weight.data.neg_()
    given = {"hidden_states": hidden, "gate_weight": weight, "correction_bias": bias}
    wanted = router.route(ids_dtype=torch.int64, **given)
    assert_same(layer(hidden, weight, bias, load)[3:5], wanted)


def test_pickles_and_graphs_of_the_second_release_give_the_bits_that_they_gave():
    folder = SAMPLES / "0.2.0"
    router, *gates, inputs, outputs = pickle.loads((folder / "objects.pickle").read_bytes())
    for gate in gates:
        routed = router.route(hidden_states=inputs[0], gate=gate, padding_mask=inputs[2])
        assert_same(routed, outputs[:2])
    if torch.__version__ < "2.16":
        pytest.skip("torch 2.16 wrote the archive")
    layer, load = torch.export.load(folder / "layer.pt2").module(), torch.zeros(8).int()
    for each in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        assert_same(each(*inputs, load), outputs)
    assert load.sum() == 2 * 8
