"""Settings, inputs and child processes that the package's tests share."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from moe_router import Router

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "configs" / "models"
DEEPSEEK = MODELS / "deepseek-v3.yaml"
SMALL = {"num_experts": 8, "top_k": 2, "scoring_func": "sigmoid", "renormalize": True}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same(found, wanted):
    """Two calls' outputs have the same types, shapes and values."""
    for one, other in zip(found, wanted, strict=True):
        torch.testing.assert_close(torch.as_tensor(one), torch.as_tensor(other), rtol=0, atol=0)


def call_arguments(router, operation, inputs, outputs):
    """Those of torch.ops.moe_router.call, without options."""
    return (
        operation,
        json.dumps(router.config),
        ",".join(inputs),
        [*inputs.values()],
        "",
        [],
        outputs,
    )


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wrapper(source, library):
    """A plugin in this folder that wraps cpu_generic."""
    inner = Router(routing=SMALL, backend="cpu_generic").info["backend"]["path"]
    options = "-shared", "-fPIC", f'-DINNER="{inner}"', "-I", ROOT / "plugin_api" / "include"
    run("cc", *options, Path(__file__).with_name(source), "-o", library, "-ldl")
    return library


def run_python(source, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), *arguments, timeout=600, **options)
