"""The command and the safetensors package read each other's files."""

import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
MIXTRAL = ROOT / "configs/models/mixtral-8x7b.yaml"


def route(folder, tensors, *options):
    save_file(tensors, folder / "in", metadata={"format": "pt", "note": 'é "\n😀'})
    command = [ROOT / "build/bin/moe-router", "route", MIXTRAL, folder / "in", "-o", folder / "out"]
    return subprocess.run([*command, *options], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [0, 1, 7])
def test_files_pass_both_ways_with_metadata_and_empty_tensors(tmp_path, dtype, tokens):
    noise = torch.rand(tokens, 8, generator=torch.Generator().manual_seed(1))
    logits = noise.argsort(dim=1) / 4  # no ties, and exact in each type
    padded = torch.arange(tokens) % 3 == 2
    tensors = {"logits": logits.to(dtype), "padding_mask": padded}

    done = route(tmp_path, tensors, "--ids-dtype", "i64", "--emit", "expert_load")

    assert done.returncode == 0, done.stderr
    found = load_file(tmp_path / "out")
    top, ids = logits.topk(2)
    torch.testing.assert_close(found["ids"], ids.masked_fill(padded[:, None], -1))
    torch.testing.assert_close(found["weights"], top.softmax(1).masked_fill(padded[:, None], 0))
    load = ids[~padded].flatten().bincount(minlength=8)
    torch.testing.assert_close(found["expert_load"], load.int())


def test_a_type_that_the_router_does_not_take_is_refused_by_name(tmp_path):
    done = route(tmp_path, {"logits": torch.zeros(1, 8, dtype=torch.float64)})

    assert done.returncode == 1
    assert "'logits' has type 'F64'" in done.stderr
