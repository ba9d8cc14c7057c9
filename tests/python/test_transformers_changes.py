"""A patched module does what the unpatched one would, whatever is done to either and when."""

import copy
import functools
from math import inf, isfinite, nan

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import attach_execution_device_hook
from torch import nn

from moe_router import Router, UnsupportedError
from moe_router._emit import WEIGHTS_AND_IDS
from moe_router.transformers import patch, record
from moe_router.transformers._kinds import kind_name
from moe_router.transformers._site import _IF_FINITE
from support import randn
from tiny_models import EXPERTS, GATES, loss_of, tiny_model, token_ids, torch_calls

pytestmark = [
    pytest.mark.usefixtures("one_thread", "no_grad"),
    pytest.mark.filterwarnings("ignore:.*(own code|changed after patch):RuntimeWarning"),
]
EITHER_ORDER = pytest.mark.parametrize("patch_first", [False, True])


def routers(model):
    return [each for each in model.modules() if kind_name(each)]


def build(model_type):
    model = tiny_model(model_type, with_head=True, first_k_dense_replace=0)
    model.set_experts_implementation("eager")
    return model


def assert_follows(model_type, change, patch_first, **settings):
    """`change` is given each router. Returns the patched model."""
    plain = build(model_type)
    before, model = plain(token_ids()).logits, copy.deepcopy(plain)
    if patch_first:
        assert patch(model, **settings).left == {}
        model(token_ids())
    for router in routers(plain) + routers(model):
        change(router)
    if not patch_first:
        patch(model, **settings)
    wanted = plain(token_ids()).logits
    assert not torch.equal(wanted, before), "the change must matter"
    torch.testing.assert_close(model(token_ids()).logits, wanted, equal_nan=True)
    return model


@EITHER_ORDER
@pytest.mark.parametrize(
    ("model_type", "path", "value"),
    [
        ("qwen3_moe", "top_k", 8),
        ("qwen3_moe", "norm_topk_prob", True),
        ("glm4_moe", "topk_group", 3),
        ("glm4_moe", "routed_scaling_factor", 1.76),
        ("deepseek_v2", "topk_method", "greedy"),
        ("deepseek_v4", "score_fn", nn.Sigmoid()),
        ("ernie4_5_moe", "norm_min", 0.9),
        ("gemma4", "config.top_k_experts", 2),
        ("laguna", "router_logit_softcapping", 3.0),
        ("longcat_flash", "get_topk_indices", lambda scores: scores.topk(3, largest=False)[1]),
        ("phimoe", "router_jitter_noise", 0.15),
        ("phimoe", "bias", nn.Parameter(randn(EXPERTS))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_changed_setting_counts(model_type, path, value, patch_first):
    holder, _, name = path.rpartition(".")

    def change(router):
        setattr(getattr(router, holder) if holder else router, name, value)

    assert_follows(model_type, change, patch_first)


def test_tiny_weights_hide_no_changed_setting():
    model = build("glm4_moe")
    routers(model)[0].weight.mul_(1e-4)
    routers(model)[0].topk_group = 3
    assert list(patch(model).left) == [GATES[0]]


def test_a_setting_that_is_put_back_gives_the_router_back_to_us():
    model = build("qwen3_moe")
    patch(model)
    routers(model)[0].top_k += 1
    with pytest.warns(RuntimeWarning, match="layers.0.mlp.gate runs transformers' own code"):
        assert "topk" in torch_calls(model)
    with pytest.raises(UnsupportedError, match="can't be recorded"), record(model):
        model(token_ids())
    routers(model)[0].top_k -= 1
    model(token_ids())
    assert "topk" not in torch_calls(model)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "axk2", "ernie4_5_moe", "longcat_flash"])
def test_a_compiled_router_is_ours_until_a_setting_changes(model_type):
    plain, graphs = build(model_type), []
    model = copy.deepcopy(plain)
    patch(model, exact_gate=True)
    hidden, router = randn(5, 32), routers(model)[0]

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(router, backend=backend, fullgraph=True)
    compiled(hidden)
    router.top_k = routers(plain)[0].top_k = 5
    torch.testing.assert_close(compiled(hidden), routers(plain)[0](hidden))
    assert ["torch.ops.moe_router" in code for code in graphs] == [True, False]


@EITHER_ORDER
def test_a_forward_that_is_replaced_on_the_class_runs(patch_first, monkeypatch):
    model = build("qwen3_moe")
    router = routers(model)[0]
    own = type(router).forward

    @functools.wraps(own)
    def doubled_in_training(self, hidden_states):
        return own(self, 2 * hidden_states if self.training else hidden_states)

    if patch_first:
        patch(model)
    monkeypatch.setattr(type(router), "forward", doubled_in_training)
    if not patch_first:
        assert "replaced its forward" in patch(model).left[GATES[0]]
    hidden = randn(5, 32)
    torch.testing.assert_close(router.train()(hidden), own(router, 2 * hidden))


@EITHER_ORDER
@pytest.mark.parametrize(
    ("model_type", "child"),
    [("afmoe", "gate"), ("deepseek_v4", "score_fn"), ("ernie4_5_moe", "moe_statics")],
)
def test_hooks_inside_a_router_run(model_type, child, patch_first):
    def change(router):
        getattr(router, child).register_forward_hook(lambda *call: call[2].flip(-1))

    assert_follows(model_type, change, patch_first, exact_gate=True)


def test_ernie_is_taken_where_accelerate_places_it_and_left_where_it_offloads():
    placed, offloaded = build("ernie4_5_moe"), build("ernie4_5_moe")
    wanted = placed(token_ids()).logits
    attach_execution_device_hook(placed, "cpu")
    cpu_offload(offloaded, torch.device("cpu"))
    assert patch(placed).left == {}
    assert patch(offloaded).taken == ()
    with record(placed):
        torch.testing.assert_close(placed(token_ids()).logits, wanted)
    torch.testing.assert_close(offloaded(token_ids()).logits, wanted)


def test_a_hook_on_every_module_sees_every_module():
    model = build("afmoe")

    def seen():
        modules = set()
        with nn.modules.module.register_module_forward_hook(lambda x, *_: modules.add(x)):
            model(token_ids())
        return modules

    wanted = seen()
    patch(model, exact_gate=True)
    assert seen() == wanted


@EITHER_ORDER
@pytest.mark.parametrize("exact_gate", [False, True])
def test_a_pruned_layer_routes_among_the_experts_that_are_left(patch_first, exact_gate):
    def prune(router):
        router.weight.data = router.weight[:5].clone()

    assert_follows("qwen3_moe", prune, patch_first, exact_gate=exact_gate)


def test_a_data_parallel_replica_routes_by_its_own_weight():
    model = build("mixtral")
    patch(model)
    router, hidden = routers(model)[0], randn(3, 32)
    replica = router._replicate_for_data_parallel()
    replica.weight = 2 * router.weight
    torch.testing.assert_close(replica(hidden), router(2 * hidden))
    with pytest.raises(UnsupportedError, match="DataParallel"), record(model):
        router._replicate_for_data_parallel()


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("axk2", lambda router: router.e_score_correction_bias.fill_(-0.7)),
        # The bias picks experts whose probabilities sum to far less than the floor.
        (
            "ernie4_5_moe",
            lambda router: (
                router.weight.mul_(200),
                router.moe_statics.e_score_correction_bias[0, :3].fill_(2),
            ),
        ),
    ],
)
def test_a_rule_holds_at_its_edge(model_type, change):
    model = assert_follows(model_type, change, patch_first=True)
    with record(model) as routes:
        model(token_ids())
    assert len(routes.ids) == len(routers(model))


@EITHER_ORDER
def test_an_f64_model_keeps_its_precision(patch_first):
    plain = build("gpt_oss")
    model = copy.deepcopy(plain)
    if patch_first:
        patch(model)
    model.double()
    if not patch_first:
        assert "f64" in next(iter(patch(model).left.values()))
    assert torch.equal(model(token_ids()).logits, plain.double()(token_ids()).logits)


def test_a_router_that_is_moved_after_patch_still_runs():
    model = build("mixtral")
    patch(model)
    assert routers(model)[0].to("meta")(torch.empty(3, 32, device="meta"))[2].shape == (3, 3)


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3", "deepseek_v4", "llama4"])
@pytest.mark.parametrize("training", [False, True])
def test_a_nan_in_a_routers_weight_reaches_the_loss(model_type, training):
    model = build(model_type)
    routers(model)[-1].weight[5, 0] = nan
    assert loss_of(model).isnan()
    assert patch(model).left == {}
    with torch.set_grad_enabled(training):
        assert loss_of(model).isnan()


@pytest.mark.parametrize("compiler", [None, pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3"])
def test_only_the_tokens_that_torch_spoils_are_spoiled(model_type, compiler):
    model = build(model_type)
    router, hidden = routers(model)[0], randn(4, 32)
    router.weight[:, :3] = 0
    router.weight[2, :2] = torch.tensor([1e30, -1e30])
    hidden[:, :3] = torch.diag(torch.tensor([1e30, 1e30, nan, 0]))[:, :3]
    logits, wanted, _ = router(hidden)
    assert (logits[0, 2], logits[1, 2]) == (inf, -inf)
    patch(model)
    run = torch.compile(router, backend=compiler, fullgraph=True) if compiler else router
    torch.testing.assert_close(run(hidden)[1].sum(1), wanted.sum(1), equal_nan=True)
    for token in range(4):
        assert router(hidden[token, None])[1].isnan().any() == wanted[token].isnan().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pitch", [8, 11])
def test_the_binding_declines_exactly_the_logits_that_are_not_finite(dtype, pitch):
    native = Router("mixtral-8x7b")._native
    memory = torch.full((9, pitch), nan, dtype=dtype)
    logits = memory[:, :8].fill_(torch.finfo(dtype).min)
    for value in (torch.finfo(dtype).max, inf, -inf, nan, -nan):
        logits[-1, -1] = value
        routed = native.try_call("route", {"logits": logits}, _IF_FINITE, WEIGHTS_AND_IDS, None)
        assert bool(routed) == isfinite(value)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("glm4_moe", "e_score_correction_bias"), ("gemma4", "per_expert_scale")],
)
def test_a_nan_in_a_routers_other_tensors_acts_as_in_torch(model_type, name):
    assert_follows(model_type, lambda router: getattr(router, name)[4].fill_(nan), True)


@pytest.mark.parametrize(
    ("model_type", "name", "values"),
    [
        ("minimax_m3_vl", "swiglu_limit", [7.0, 0.2]),
        ("mixtral", "act_fn", [nn.GELU(), nn.GELU("tanh")]),
    ],
)
def test_a_changed_activation_counts(model_type, name, values):
    plain, model = build(model_type), build(model_type)
    patch(model)
    for value in values:
        for module in (*plain.modules(), *model.modules()):
            if hasattr(module, "has_gate"):
                setattr(module, name, value)
        torch.testing.assert_close(model(token_ids()).logits, plain(token_ids()).logits)


@pytest.mark.parametrize(
    ("model_type", "target", "code"),
    [
        ("llama4", "torch.nn.Linear.forward", lambda self, x: 2 * x @ self.weight.T),
        (
            "phimoe",
            "transformers.models.phimoe.modeling_phimoe.sparsemixer",
            lambda logits, **_: logits.softmax(-1).topk(2),
        ),
    ],
    ids=["its base class", "a function"],
)
def test_code_that_a_router_calls_may_be_replaced_later(model_type, target, code, monkeypatch):
    assert_follows(model_type, lambda _: monkeypatch.setattr(target, code), patch_first=True)
