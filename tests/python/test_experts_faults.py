"""Faults that other expert kernels have shipped, each with the report that told of it."""

import mmap
import os

import numpy as np
import pytest
import torch

from moe_router import InvalidArgumentError, Projection
from plain_experts import (
    E2M1,
    FORMATS,
    assert_near,
    check_experts,
    draw_batch,
    draw_layer,
    draw_projection,
    plain_experts,
    with_tensors,
)
from support import ROOT, run_python

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def router(isa_router):
    torch.manual_seed(0)
    return isa_router


def constant(value, size=32):
    """One expert, whose every output is `value` times its first input."""
    weight = torch.zeros(1, size, size)
    weight[..., 0] = value
    return Projection(weight)


def run_one(router, **arguments):
    """A token of ones in one slot of weight 1."""
    slot = torch.ones(1, 1), torch.zeros(1, 1).int()
    return router.experts(torch.ones(1, 32), *slot, **{"down_proj": constant(1)} | arguments)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "fp8-block-e8m0"])
def test_each_block_of_a_grid_that_is_not_square_takes_its_own_scale(router, name):
    """flashinfer#4093"""
    layer = draw_layer(name, 2, 384, 256)
    for projection in layer.values():
        steps = torch.randperm(projection.scales.numel()).view_as(projection.scales) % 9
        projection.scales.copy_(projection.scales.min() - 4 + steps)
    for tokens in (1, 40):
        check_experts(router, *draw_batch(tokens, 2, hidden=384, dtype=torch.float32), **layer)


def test_shards_that_cut_a_block_sum_to_the_whole(router):
    """vllm#48173"""
    layer, batch = draw_layer("fp8-block", 4, 64, 384), draw_batch(9, dtype=torch.float32)

    def shard(projection, axis, which):
        # Blocks of 64 repeat the scales of those of 128, so that 192 columns are whole blocks.
        scales = projection.scales.repeat_interleave(2, axis).chunk(2, axis)[which]
        block = (64, 128) if axis == 1 else (128, 64)
        return Projection(projection.weight.chunk(2, axis)[which], scales=scales, block=block)

    shards = [
        {key: shard(each, 2 if key == "down_proj" else 1, which) for key, each in layer.items()}
        for which in (0, 1)
    ]
    found = sum(router.experts(*batch, **each) for each in shards)
    assert_near(found, plain_experts(*batch, **layer))


def test_gate_and_up_keep_their_own_global_scales_and_need_no_input_scale(router):
    """vllm#54974 and vllm#54189"""
    layer = draw_layer("nvfp4")
    layer["up_proj"].multiplier.mul_(10 * torch.arange(1, 5))
    assert check_experts(router, *draw_batch(9), **layer).all()


@pytest.mark.parametrize("tokens", [1, 40])
def test_every_e8m0_byte_scales_every_fp4_code(router, tokens):
    """TransformerEngine#3262"""
    # Output 16 * byte + code has that code for its first input, which is the square of `root`.
    weight = torch.zeros(1, 4096, 16, dtype=torch.uint8)
    weight[0, :, 0] = torch.arange(16).repeat(256)
    scales = torch.arange(256).byte().repeat_interleave(16).view(1, 4096, 1)
    down = Projection(weight, scales=scales, block=(1, 32), packed="fp4")
    powers = (2 ** (torch.arange(256).double() - 127)).index_fill(0, torch.tensor(255), torch.nan)
    slot = torch.ones(tokens, 1), torch.zeros(tokens, 1).int()
    # Each input keeps half of the range within f32's normal numbers.
    for root, part in ((2.0**10, slice(0, 128)), (2.0**-10, slice(128, 256))):
        up = Projection(torch.zeros(1, 32, 4096), bias=torch.eye(1, 32) * root)
        found = router.experts(
            torch.zeros(tokens, 4096), *slot, up_proj=up, down_proj=down, activation="relu2"
        )
        wanted = (powers[:, None] * E2M1 * root**2).float()
        torch.testing.assert_close(
            found[-1].view(256, 16)[part], wanted[part], rtol=0, atol=0, equal_nan=True
        )


def test_int4_scales_keep_their_signs(router):
    """onnxruntime-genai#2209"""
    layer = draw_layer("int4")
    for projection in layer.values():
        projection.scales.mul_(torch.randint(2, projection.scales.shape) * 2 - 1)
    for tokens in (1, 40):
        check_experts(router, *draw_batch(tokens), **layer)


@pytest.mark.parametrize("transposed", [False, True])
def test_interleaved_gate_and_up_are_not_read_as_halves(router, transposed):
    """vllm#29273"""
    gate, up = constant(1).weight, constant(3).weight
    for both, parts in (
        (torch.cat([gate, up], 1), (slice(32), slice(32, None))),
        (torch.stack([gate, up], 2).flatten(1, 2), (slice(0, None, 2), slice(1, None, 2))),
    ):
        both = both.mT.contiguous().mT if transposed else both
        found = run_one(
            router, gate_proj=Projection(both[:, parts[0]]), up_proj=Projection(both[:, parts[1]])
        )
        torch.testing.assert_close(found, torch.full((1, 32), 3 * 0.7310586))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_clamped(router, name):
    """tokenspeed#1647"""
    layer = draw_layer(name)
    for key in ("gate_proj", "up_proj"):
        layer[key] = layer[key]._replace(bias=torch.randint(2, (4, 48)) * 60.0 - 30)
    for tokens in (1, 40):
        check_experts(router, *draw_batch(tokens), **layer, activation="clamp_silu", limit=10)


@pytest.mark.parametrize(("activation", "wanted"), [("clamp_silu", 0.7310586), ("silu_clamp", 1.0)])
def test_the_clamp_comes_before_or_after_silu(router, activation, wanted):
    """TensorRT-LLM#19217"""
    layer = {"gate_proj": constant(5), "up_proj": constant(1)}
    found = run_one(router, **layer, activation=activation, limit=1)
    torch.testing.assert_close(found, torch.full((1, 32), wanted))


def test_the_down_bias_takes_the_slots_weight_also_summed_over_ranks(router):
    """Automodel#2591"""
    zeros = torch.zeros(4, 32, 32)
    batch = torch.ones(1, 32), torch.full((1, 4), 0.25), torch.arange(4)[None]

    def rank(experts, expert_map=None):
        down = Projection(zeros[:experts], torch.ones(experts, 32))
        up = Projection(zeros[:experts])
        return router.experts(*batch, up_proj=up, down_proj=down, expert_map=expert_map)

    ranks = rank(2, torch.tensor([0, 1, -1, -1])) + rank(2, torch.tensor([-1, -1, 0, 1]))
    assert rank(4).tolist() == ranks.tolist() == [[1] * 32]


def test_an_expert_past_four_gib_is_found(router):
    """kernels-community#1028"""
    batch, layer = draw_batch(9, dtype=torch.float32), draw_layer("mxfp4")
    step = 3 << 29
    # MAP_NORESERVE, which Python names only from 3.13.
    memory = mmap.mmap(-1, 4 * step, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)
    whole, used = torch.frombuffer(memory, dtype=torch.uint8), 0

    def far_apart(tensor):
        nonlocal used
        spread = whole.as_strided(tensor.shape, (step, *tensor.stride()[1:]), used)
        used += tensor[0].numel()
        return spread.copy_(tensor)

    spread = {key: with_tensors(each, far_apart) for key, each in layer.items()}
    assert torch.equal(router.experts(*batch, **spread), check_experts(router, *batch, **layer))


def test_inputs_may_be_on_read_only_pages_and_the_output_may_not_overlap_them(router, tmp_path):
    """vllm#28942"""
    batch, layer = draw_batch(9, dtype=torch.float32), draw_layer("mxfp4")

    def mapped(tensor):
        path = tmp_path / f"{id(tensor)}.npy"
        np.save(path, tensor.numpy())
        return np.load(path, mmap_mode="r")

    files = {key: with_tensors(each, mapped) for key, each in layer.items()}
    found = router.experts(*map(mapped, batch), **files)
    assert torch.equal(torch.from_numpy(found), check_experts(router, *batch, **layer))

    hidden, weight = torch.ones(1, 32), torch.ones(1, 32, 32)
    inputs = {"hidden_states": hidden, "weights": batch[1][:1], "ids": batch[2][:1]}
    inputs |= {"up_proj.weight": weight, "down_proj.weight": weight}
    for output in (hidden, weight[0, 3:4]):
        with pytest.raises(InvalidArgumentError, match="overlap"):
            router._call("experts", inputs, {}, {"output": output})
        assert (output == 1).all()


@pytest.mark.parametrize("name", ["bf16", "fp8-block", "mxfp4", "nvfp4"])
def test_nan_that_an_earlier_call_left_in_the_workspace_reaches_no_token(router, name):
    """vllm#38148"""
    spoilt = draw_projection("f32", 4, 160, 160)
    spoilt.weight.untyped_storage().fill_(0xFF)
    hidden, weights, ids = draw_batch(300, hidden=160, dtype=torch.float32)
    hidden.untyped_storage().fill_(0xFF)
    router.experts(hidden, weights, ids, gate_proj=spoilt, up_proj=spoilt, down_proj=spoilt)

    hidden, weights, _ = draw_batch(34, width=1, hidden=70)
    ids = torch.tensor([1] + [2] * 33)[:, None]
    check_experts(router, hidden, weights, ids, **draw_layer(name, hidden=70, intermediate=38))


THREADS = """
    import os, time
    from concurrent.futures import ThreadPoolExecutor
    import torch
    from moe_router import Router
    from plain_experts import draw_batch, draw_layer, with_tensors
    from support import SMALL

    torch.manual_seed(0)
    router = Router(routing=SMALL, backend="cpu_generic")
"""


def run_with_threads(source, **environment):
    folder = ROOT / "tests" / "python"
    run_python(THREADS + source, cwd=folder, env={**os.environ, **environment})


def test_any_number_of_threads_gives_the_same_bits_and_ends():
    """onnxruntime#29047"""
    run_with_threads(
        """
    for name, tokens in (("bf16", 1), ("mxfp4", 3), ("fp8-block", 50), ("f32", 700)):
        batch, layer = draw_batch(tokens, hidden=320), draw_layer(name, 4, 320, 416)
        torch.set_num_threads(1)
        wanted = router.experts(*batch, **layer)
        for threads in range(2, 9):
            torch.set_num_threads(threads)
            # A new thread has not learnt to work alone from a busy machine.
            with ThreadPoolExecutor(1) as fresh:
                assert torch.equal(fresh.submit(router.experts, *batch, **layer).result(), wanted)

    batch = [each.numpy() for each in draw_batch(2, hidden=256, dtype=torch.float32)]
    layer = draw_layer("mxfp4", 4, 256, 256)
    layer = {key: with_tensors(each, torch.Tensor.numpy) for key, each in layer.items()}
    wanted = router.experts(*batch, **layer)
    for threads in (1, 2, 3, 8):
        router = Router(routing=SMALL, backend="cpu_generic", threads=threads)
        assert all((router.experts(*batch, **layer) == wanted).all() for _ in range(2500))
    """,
        OMP_WAIT_POLICY="PASSIVE",
    )


def test_more_threads_than_cores_leave_the_core_to_the_work():
    """ollama#17916. It compares CPU time, which other processes hardly change."""
    run_with_threads(
        """
    batch, layer = draw_batch(1, width=4, hidden=1024), draw_layer("bf16", 4, 1024, 512)
    torch.set_num_threads(8)
    torch.ones(1 << 20).sum()  # starts the threads
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {min(os.sched_getaffinity(0))})

    def cpu_time(router):
        start = time.process_time()
        for _ in range(1500):
            router.experts(*batch, **layer)
        return time.process_time() - start

    eight, one = cpu_time(router), cpu_time(Router("mixtral-8x7b", threads=1))
    assert eight < 2 * one, f"eight threads took {eight / one:.1f} times the CPU time of one"
    """
    )
