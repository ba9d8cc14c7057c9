"""Patched models that each release pickled. released/make_models.py made the samples."""

import pickle
from pathlib import Path

import pytest
import torch
import transformers

from moe_router.transformers import record
from tiny_models import torch_calls


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="they hold its own objects")
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_pickled_model_is_still_patched_and_its_patch_can_be_undone(release):
    sample = Path(__file__).parent / "released" / release / "models.pickle"
    for model, patched, tokens, wanted in pickle.loads(sample.read_bytes()):
        with record(model) as routes:
            torch.testing.assert_close(model(tokens).logits, wanted)
        assert tuple(routes.ids) == patched.taken != ()
        assert len(patched.experts_taken) == len(patched.gates_taken) == (release == "0.2.0")

        assert "topk" not in torch_calls(pickle.loads(pickle.dumps(model)), tokens)
        patched.undo()
        assert "topk" in torch_calls(model, tokens)
