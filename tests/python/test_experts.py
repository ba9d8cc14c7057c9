"""Router.experts against float64: every format, layout, activation and instruction set."""

import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

from moe_router import (
    InvalidArgumentError,
    Projection,
    Router,
    UnsupportedError,
    _projection,
)
from plain_experts import (
    FLOATS,
    FORMATS,
    QUANTIZED,
    check_experts,
    draw_batch,
    draw_layer,
    draw_projection,
    with_tensors,
)
from support import SMALL, assert_same

pytestmark = pytest.mark.usefixtures("one_thread")

ACTIVATIONS = [
    *({"activation": name} for name in ("silu", "gelu", "gelu_tanh", "relu2")),
    {"activation": "clamp_silu", "limit": 1.5},
    {"activation": "silu_clamp", "limit": 1},
    {"activation": "swiglu_oai", "limit": 2.0, "alpha": 1.702},
    {"activation": "situ", "limit": 1.0},
    {"activation": "situ", "limit": 1.0, "up_limit": 2.0},
]


@pytest.fixture
def router():
    torch.manual_seed(0)
    return Router(routing=SMALL, backend="cpu_generic")


def spaced(tensor, axis, step, start=0):
    """The same values, as every `step`th entry of a larger tensor whose other bytes are NaN."""
    shape = list(tensor.shape)
    shape[axis] = shape[axis] * step + start
    larger = torch.empty(shape, dtype=tensor.dtype)
    larger.untyped_storage().fill_(0xFF)
    return larger[(slice(None),) * axis + (slice(start, None, step),)].copy_(tensor)


def draw_layout(draw, projection):
    layouts = [
        lambda weight: weight,
        lambda weight: spaced(weight, 0, 2),
        lambda weight: spaced(weight, 1, 1, start=3),
        lambda weight: spaced(weight, 1, 2, start=1),
        lambda weight: spaced(weight, 2, 1, start=1),
    ]
    if projection.scales is None:
        layouts += [lambda weight, n=n: spaced(weight.mT, 2, n, n - 1).mT for n in (1, 2)] * 2
    weight = draw.choice(layouts)(projection.weight)
    others = with_tensors(projection, lambda t: spaced(t, draw.randrange(t.dim()), 2))
    return draw.choice([projection, others])._replace(weight=weight)


def draw_call(seed, name):
    """Sizes that fit no tile, ids that stray and repeat, and any layout."""
    draw = random.Random(f"{name} {seed}")
    torch.manual_seed(draw.getrandbits(32))
    unit = 1 if name in FLOATS or QUANTIZED[name][0] == "fp8" else 2
    hidden, intermediate = (
        draw.choice([32, 128, 160, 288, unit * draw.randint(8, 150)]) for _ in range(2)
    )
    experts, width = draw.randint(1, 6), draw.randint(1, 4)
    block = draw.choice([None, None, None, (draw.choice([1, 3, 32]), draw.choice([16, 48, 4096]))])
    layer = draw_layer(name, experts, hidden, intermediate, bias=draw.random() < 0.5, block=block)
    if draw.random() < 0.2:
        layer["down_proj"] = draw_projection(draw.choice([*FLOATS]), experts, hidden, intermediate)
    arguments = {key: draw_layout(draw, each) for key, each in layer.items()}
    arguments |= draw.choice(ACTIVATIONS)
    if "limit" not in arguments and draw.random() < 0.3:
        arguments["gate_proj"] = None
    arguments["weights_on_input"] = draw.random() < 0.2
    tokens, dtype = draw.choice([1, 2, 5, 9, 40, 131]), draw.choice([*FLOATS.values()])
    states, weights, ids = draw_batch(tokens, experts + 3, width, hidden, dtype)
    ids = (ids - 1).to(draw.choice([torch.int32, torch.int64]))
    if draw.random() < 0.3:
        arguments["expert_map"] = torch.randint(-1, experts + 1, (experts + 1,))
    weights = weights.to(draw.choice([*FLOATS.values()]))
    return (spaced(states, 0, draw.choice([1, 2])), weights, ids), arguments


@pytest.mark.parametrize("name", FORMATS)
def test_random_calls_are_right_and_a_tokens_bits_ignore_its_batch(isa_router, name):
    for seed in range(12):
        print("seed", seed)
        batch, arguments = draw_call(seed, name)
        whole = check_experts(isa_router, *batch, **arguments)
        for part in (slice(-1, None), slice(1, 4), slice(None, None, 3)):
            found = isa_router.experts(*(each[part] for each in batch), **arguments)
            assert torch.equal(found, whole[part])


def test_a_batch_past_the_workspaces_limit_is_right(router):
    batch, layer = draw_batch(9000, hidden=32), draw_layer("mxfp4", hidden=32, intermediate=32)
    whole = check_experts(router, *batch, **layer)
    assert torch.equal(router.experts(*(each[-2:] for each in batch), **layer), whole[-2:])


@pytest.mark.parametrize("name", ["bf16", "fp8-block", "nvfp4"])
def test_a_nan_spoils_only_its_own_token_and_an_empty_slot_none(isa_router, name):
    torch.manual_seed(0)
    (hidden, weights, ids), layer = draw_batch(20), draw_layer(name, bias=True)
    ids[5], ids[6, 0] = -1, 4
    wanted = isa_router.experts(hidden, weights, ids, **layer)
    hidden[3, 7] = hidden[5] = weights[5] = weights[6, 0] = torch.nan
    found = isa_router.experts(hidden, weights, ids, **layer)
    assert found[3].isnan().all()
    assert not found[5].any()
    found[3] = wanted[3]
    assert torch.equal(found, wanted)


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return tensor.numpy()
    bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
    return bits.numpy().view(getattr(ml_dtypes, name))


@pytest.mark.parametrize("name", FORMATS)
def test_numpy_gives_torchs_bits_also_from_weights_that_run_backwards(router, name):
    batch, arguments = draw_call(0, name)
    wanted = as_numpy(router.experts(*batch, **arguments))

    def backwards(tensor):
        return as_numpy(tensor)[::-1].copy()[::-1]

    for convert in (as_numpy, backwards):
        given = {
            key: with_tensors(each, convert) if isinstance(each, Projection) else each
            for key, each in arguments.items()
        }
        if "expert_map" in given:
            given["expert_map"] = given["expert_map"].numpy()
        found = router.experts(*map(as_numpy, batch), **given)
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(*(each.astype("f4") for each in (found, wanted)), 0, 0)


@pytest.mark.parametrize("array", ["torch", "torch without DLPack's exchange"], indirect=True)
@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.8 brought these types")
def test_packed_bytes_and_e8m0_may_have_any_of_their_types(array):
    router, batch, layer = Router(routing=SMALL), draw_batch(5), draw_layer("mxfp4")
    wanted, up = check_experts(router, *batch, **layer), layer["up_proj"]
    for changes in (
        {"weight": up.weight.view(torch.int8)},
        {"weight": up.weight.view(torch.float4_e2m1fn_x2)},
        {"weight": up.weight.view(torch.float4_e2m1fn_x2), "packed": None},
        {"scales": up.scales.view(torch.float8_e8m0fnu)},
    ):
        found = router.experts(*batch, **layer | {"up_proj": up._replace(**changes)})
        assert torch.equal(found, wanted)


def test_leading_dimensions_and_empty_batches_keep_their_shape(router):
    batch, layer = draw_batch(6), draw_layer("bf16")
    nested = [each.view(2, 3, -1) for each in batch]
    wanted = router.experts(*batch, **layer).view(2, 3, 64)
    assert torch.equal(router.experts(*nested, **layer), wanted)
    assert torch.equal(router.experts(nested[0], *batch[1:], **layer), wanted)
    assert router.experts(*draw_batch(0), **layer).shape == (0, 64)
    assert torch.equal(router.experts(*draw_batch(2, width=0), **layer), torch.zeros(2, 64))


def test_the_next_call_sees_a_rewritten_weight(router):
    batch, layer = draw_batch(6), draw_layer("f32")
    before = router.experts(*batch, **layer)
    layer["down_proj"].weight.numpy()[...] *= -2
    assert torch.equal(router.experts(*batch, **layer), -2 * before)


@pytest.mark.parametrize("fused", ["concatenated", "interleaved"])
@pytest.mark.parametrize("name", ["bf16", "transposed", "nvfp4", "fp8-tensor", "fp8-block"])
def test_a_fused_gate_and_up_is_parted_as_its_views_would_be(router, name, fused):
    transposed, batch = name == "transposed", draw_batch(5)
    name = "f32" if transposed else name
    both, down = draw_projection(name, 4, 256, 64, True), draw_projection(name, 4, 64, 128, True)
    if transposed:
        both, down = (p._replace(weight=p.weight.mT.contiguous().mT) for p in (both, down))

    def half(which):
        def of(tensor):
            if tensor.dim() == 1 or tensor.shape[1] == 1:
                return tensor
            return tensor[:, which::2] if fused == "interleaved" else tensor.chunk(2, 1)[which]

        return with_tensors(both, of)

    stored = [p._replace(weight=p.weight.mT) if transposed else p for p in (both, down)]
    hidden, weights, ids = batch
    layout = {"fused": fused, "transposed": int(transposed)}
    call = router, hidden, ids, weights, (None, *stored), ("silu", None, None, None), layout
    if (name, fused) == ("fp8-block", "interleaved"):
        with pytest.raises(InvalidArgumentError, match=r"up_proj\.scales .* do not part"):
            _projection.run_experts(*call)
        return
    wanted = check_experts(router, *batch, gate_proj=half(0), up_proj=half(1), down_proj=down)
    assert_same([_projection.run_experts(*call)], [wanted])


def changed(name, **changes):
    """Gives the arguments in which each of a projection's fields is a function of the old one."""

    def change(layer):
        old = layer[name]
        return {name: old._replace(**{key: f(getattr(old, key)) for key, f in changes.items()})}

    return change


REFUSALS = [
    ("bf16", changed("up_proj", weight=lambda w: w[0]), r"up_proj.weight.*\[48, 64\]"),
    ("bf16", changed("up_proj", weight=lambda w: w[None]), r"up_proj.weight has shape \[1, 4,"),
    ("bf16", changed("up_proj", weight=lambda w: w.double()), "up_proj.weight has type.*float64"),
    ("bf16", changed("up_proj", weight=lambda w: w.int()), "up_proj.weight.*i32"),
    ("bf16", changed("gate_proj", weight=lambda w: w[:3]), r"gate_proj.weight.*wanted \[4, 48"),
    ("bf16", changed("down_proj", weight=lambda w: w.mT), r"down_proj.weight.*wanted \[4, 64, 48"),
    ("bf16", changed("up_proj", bias=lambda b: b[:, 1:]), "up_proj.bias.*47"),
    ("bf16", changed("up_proj", bias=lambda b: b.byte()), "up_proj.bias has type torch.uint8"),
    ("bf16", changed("up_proj", block=lambda _: (1, 32)), "up_proj.block.*scales is not"),
    ("bf16", changed("up_proj", packed=lambda _: "fp4"), "up_proj.packed.*has type bf16"),
    ("mxfp4", changed("up_proj", packed=lambda _: None), "up_proj.weight holds bytes"),
    ("mxfp4", changed("up_proj", packed=lambda _: "nf4"), "'nf4', wanted one of fp4, int4"),
    ("mxfp4", changed("up_proj", block=lambda _: None), "up_proj.block is None"),
    ("mxfp4", changed("up_proj", block=lambda _: 32), "up_proj.block is 32"),
    ("mxfp4", changed("up_proj", block=lambda _: (1, 24)), "up_proj.block.*multiple of 16"),
    ("mxfp4", changed("up_proj", block=lambda _: (0, 32)), "up_proj.block"),
    ("mxfp4", changed("up_proj", block=lambda _: (1, 16)), r"up_proj.scales.*\[4, 48, 4\]"),
    ("mxfp4", changed("up_proj", scales=lambda s: s.char()), "up_proj.scales has type torch.int8"),
    ("mxfp4", changed("up_proj", scales=lambda s: s.int()), "up_proj.scales.*i32"),
    ("mxfp8", changed("up_proj", weight=lambda w: w.to(torch.float8_e5m2)), "float8_e5m2"),
    ("mxfp8", changed("up_proj", weight=lambda w: w.bfloat16()), "up_proj.scales.*bf16"),
    ("nvfp4", changed("up_proj", multiplier=lambda m: m[0]), "up_proj.multiplier has shape"),
    ("nvfp4", changed("up_proj", multiplier=lambda m: m.half()), "up_proj.multiplier.*f16"),
    ("bf16", lambda _: {"activation": "swish"}, "activation is 'swish', wanted one of silu, "),
    ("bf16", lambda _: {"activation": "clamp_silu"}, "clamp_silu needs limit"),
    ("bf16", lambda _: {"activation": "swiglu_oai", "limit": 7.0}, "needs alpha"),
    ("bf16", lambda _: {"activation": "situ", "limit": 1, "gate_proj": None}, "needs gate_proj"),
    ("bf16", lambda _: {"activation": "situ", "limit": -1.0}, "limit is -1"),
    ("bf16", lambda _: {"activation": "situ", "limit": torch.nan}, "limit is nan"),
    ("bf16", lambda _: {"limit": 0.0}, "limit is 0.0"),
    ("bf16", lambda _: {"alpha": 1.7}, "alpha is 1.7, but activation silu does not use it"),
]


@pytest.mark.parametrize(("name", "change", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_refusal_names_its_cause_for_real_and_meta_tensors(router, name, change, message):
    for device in ("cpu", "meta"):
        layer = draw_layer(name, bias=True)
        layer = {key: with_tensors(p, lambda t, on=device: t.to(on)) for key, p in layer.items()}
        with pytest.raises(InvalidArgumentError, match=message):
            router.experts(*(t.to(device) for t in draw_batch(2)), **layer | change(layer))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("bf16", lambda weight: spaced(weight, 2, 2)),
        ("bf16", lambda weight: spaced(weight.mT, 2, 3).mT),
        ("bf16", torch._neg_view),
        ("mxfp8", lambda weight: weight.mT.contiguous().mT),
        ("int4", lambda weight: weight.mT.contiguous().mT),
    ],
)
def test_a_layout_that_would_need_a_copy_is_refused(router, name, change):
    layer = draw_layer(name)
    with pytest.raises(InvalidArgumentError, match=r"down_proj\.weight.*layout.*never copied"):
        router.experts(*draw_batch(2), **layer | changed("down_proj", weight=change)(layer))


def test_an_argument_of_the_wrong_type_is_named(router):
    batch, layer = draw_batch(2), draw_layer("f32")
    weight = layer["up_proj"].weight
    for changes, message in (
        ({"up_proj": weight}, "up_proj is of type Tensor, wanted a moe_router.Projection"),
        ({"gate_proj": Projection(None)}, "gate_proj.weight is None"),
        ({"up_proj": Projection(weight.numpy())}, "up_proj.weight is of type .*ndarray"),
        ({"activation": "situ", "limit": "7"}, "limit is of type str"),
    ):
        with pytest.raises(TypeError, match=message):
            router.experts(*batch, **layer | changes)


@pytest.mark.parametrize("trained", ["hidden_states", "weights", "down_proj.weight"])
def test_a_call_that_needs_a_gradient_is_refused_with_advice(router, trained):
    batch, layer = draw_batch(2), draw_layer("f32")
    wanted = router.experts(*batch, **layer)
    named = {"hidden_states": batch[0], "weights": batch[1]}
    named.get(trained, layer["down_proj"].weight).requires_grad_()
    with pytest.raises(UnsupportedError, match=rf"but {trained} requires one.*no_grad.*permute"):
        router.experts(*batch, **layer)
    with torch.no_grad():
        assert torch.equal(router.experts(*batch, **layer), wanted)


def test_a_backend_without_the_operation_says_so(older):
    with pytest.raises(UnsupportedError, match="experts"):
        Router(older).experts(*draw_batch(2), **draw_layer("f32"))


@pytest.mark.parametrize("name", ["bf16", "mxfp4"])
def test_a_call_makes_no_array_but_its_output(router, name):
    layer = draw_layer(name, hidden=256, intermediate=256)
    layer = {
        key: with_tensors(each, lambda tensor: as_numpy(spaced(tensor, 1, 2)))
        for key, each in layer.items()
    }
    batch = [as_numpy(each) for each in draw_batch(8, hidden=256)]
    router.experts(*batch, **layer)
    tracemalloc.start()
    output = router.experts(*batch, **layer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert output.nbytes <= peak < output.nbytes + 4096
