"""Inputs, comparisons and child processes for the tests of both engines."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

EXPERTS, TOP_K, TOKENS = 64, 6, 37


def batch(tokens=TOKENS, experts=EXPERTS):
    """Hidden states and f32 logits, which do not tie: the engines break ties in no fixed way."""
    generator = torch.Generator().manual_seed(tokens)
    return torch.zeros(tokens, 8), 2 * torch.randn(tokens, experts, generator=generator)


def bias(experts=EXPERTS):
    return 0.1 * torch.randn(experts, generator=torch.Generator().manual_seed(1))


def token_table(vocabulary=50):
    generator = torch.Generator().manual_seed(2)
    table = torch.rand(vocabulary, EXPERTS, generator=generator).argsort()[:, :TOP_K]
    return table.int().contiguous(), torch.randint(vocabulary, (TOKENS,), generator=generator)


def every(**choices):
    """Each combination of the choices, as a dict."""
    for values in itertools.product(*choices.values()):
        flags = dict(zip(choices, values, strict=True))
        yield pytest.param(flags, id="-".join(f"{name}={value}" for name, value in flags.items()))


def assert_same_routes(ours, native):
    """The same experts with the same weights. The engines' order within a row is arbitrary."""
    assert (ours[0].dtype, ours[1].dtype) == (torch.float32, torch.int32)
    our_ids, our_order = ours[1].long().sort(stable=True)
    native_ids, native_order = native[1].long().sort(stable=True)
    assert torch.equal(our_ids, native_ids)
    live = our_ids >= 0
    torch.testing.assert_close(
        ours[0].gather(1, our_order)[live],
        native[0].float().gather(1, native_order)[live],
        rtol=1e-5,
        atol=1e-9,
    )


def run_python(*arguments, prefix=(), **environment):
    return subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=900,
        check=False,
    )
