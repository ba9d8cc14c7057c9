"""The SGLang and vLLM adapters' own logic. tests/engines runs them against the real engines."""

import logging
import os
import resource
import subprocess
import sys
from importlib import metadata
from types import ModuleType

import numpy as np
import pytest

from moe_router import InvalidArgumentError, Router, RouterError, UnsupportedError, sglang, vllm
from moe_router._engines import frames, hooking, read_config
from moe_router._engines.routers import Custom, Routers, Service
from moe_router._engines.sglang_rules import Finish, HashLayer, TopKLayer
from moe_router._engines.vllm_rules import RouterLayer
from support import ROOT

GROUPS = {"grouped": True, "num_expert_group": 4, "topk_group": 2}
OWN = "the model has its own routing function"


def sglang_layer(device="cpu", **flags):
    return TopKLayer(device, 16, 4, **flags)


def vllm_layer(kind="CPURouter", **flags):
    return RouterLayer(kind, "cpu", 16, 4, **flags)


def make_routers(**config):
    return Routers(config, logging.getLogger("moe_router.test"))


@pytest.mark.parametrize(
    ("group", "module"), [("sglang.srt.plugins", sglang), ("vllm.general_plugins", vllm)]
)
def test_the_engine_finds_our_entry_point(group, module):
    (entry,) = metadata.entry_points(group=group, name="moe_router")
    assert entry.load() is module.register


@pytest.mark.parametrize("environment", [{}, {"MOE_ROUTER_CONFIG": ""}])
def test_without_the_variable_the_entry_points_import_nothing_heavy(environment):
    script = (
        "import sys; from moe_router import sglang, vllm; sglang.register(); vllm.register();"
        "print(sorted({'torch', 'numpy', 'sglang', 'vllm'} & sys.modules.keys()))"
    )
    usual = {name: value for name, value in os.environ.items() if name != "MOE_ROUTER_CONFIG"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=usual | environment)
    assert printed.strip() == b"[]"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("absent.yaml", None, "absent.yaml"),
        ("a.yaml", "thread: 2", "a.yaml:1"),
        ("a.yaml", "backend: cpu_generik", "cpu_generik is not installed; there are .*cpu_generic"),
        ("a.yaml", "backend: ./absent.so", "absent.so is not installed"),
        ("a.yaml", "device: cuda:1", "wanted cuda"),
        ("a.yaml", "routing: {top_k: 2}", "without `routing:`"),
        (
            "a.yaml",
            "routing: {num_experts: 8, top_k: 2, scoring_func: softmax, renormalize: true}",
            "has routing settings",
        ),
        ("a.yaml", "model: ./absent", "without `routing:` and `model:`"),
        (
            "config.json",
            '{"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}',
            "names a model",
        ),
    ],
)
def test_a_wrong_config_stops_either_engine(name, text, cause, tmp_path, monkeypatch):
    if text is not None:
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("MOE_ROUTER_CONFIG", str(tmp_path / name))
    with pytest.raises(RouterError, match=f"MOE_ROUTER_CONFIG=.*{cause}"):
        vllm.register()
    with pytest.raises(SystemExit, match=cause):  # which `except Exception` does not catch
        sglang.register()


def test_the_yamls_settings_reach_the_router_with_what_the_layer_needs(tmp_path):
    path = tmp_path / "router.yaml"
    path.write_text("backend: [absent, cpu_generic]\nthreads: 1\nuses: [packed]\n")
    info = make_routers(**read_config(str(path))).decide(vllm_layer(masks_padding=True)).info
    assert (info["backend"]["name"], info["threads"]) == ("cpu_generic", 1)
    assert set(info["uses"]) == {"packed", "padding_mask", "i64_ids"}


def test_a_config_for_another_device_than_the_engines_is_refused():
    with pytest.raises(InvalidArgumentError, match="device is cuda, but the engine runs on cpu"):
        make_routers(device="cuda").decide(sglang_layer())


def test_a_backend_that_cannot_be_made_is_an_error_and_no_layer_left():
    with pytest.raises(RouterError, match="abacus"):
        make_routers(backend_options={"max_isa": "abacus"}).decide(sglang_layer())


@pytest.mark.parametrize(
    ("layer", "routed", "shared"),
    [
        (sglang_layer(factor=2.5), 1, []),
        (sglang_layer(factor=2.5, factor_in_weights=True), 2.5, []),
        (sglang_layer(factor=2.5, shared_slots=1, **GROUPS), 1, [0.4]),
        (sglang_layer(factor=2.5, factor_in_weights=True, shared_slots=1, **GROUPS), 2.5, [1]),
        (vllm_layer(factor=2.5), 1, []),
        (vllm_layer(factor=2.5, scoring_func="sigmoid"), 2.5, []),
        (vllm_layer(factor=2.5, **GROUPS), 2.5, []),
    ],
)
def test_the_scaling_factor_is_applied_where_the_engine_applies_it(layer, routed, shared):
    logits = np.linspace(-2, 2, 16, dtype=np.float32)[None]
    (weights,), _ = make_routers().decide(layer).route(logits)
    assert weights[:4].sum() == pytest.approx(routed)
    assert weights[4:].tolist() == pytest.approx(shared)


@pytest.mark.parametrize(
    ("layer", "scoring_func", "group_score"),
    [
        (sglang_layer(biased=True, **GROUPS), "sigmoid", "top2_sum"),
        (sglang_layer(**GROUPS), "softmax", "max"),
        (vllm_layer(biased=True, **GROUPS), "softmax", "top2_sum"),
        (vllm_layer(**GROUPS), "softmax", "max"),
    ],
)
def test_a_bias_changes_how_groups_are_scored(layer, scoring_func, group_score):
    routing = layer.rule().routing
    assert (routing["scoring_func"], routing["group_score"]) == (scoring_func, group_score)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (sglang_layer(custom=Custom(()), shared_slots=1), "knows nothing of the fused shared"),
        (sglang_layer(per_rank_slots=1, paths_agree=False), "placeholder"),
        (sglang_layer("cuda", trtllm_routed=True, renormalize=False), "raw logits"),
        (sglang_layer("cuda", aiter=True), "AITER"),
        (sglang_layer(shared_slots=1), "only in one CUDA kernel"),
        (sglang_layer(shared_slots=2, factor=1.0, **GROUPS), "several fused shared"),
        (sglang_layer(shared_slots=1, **GROUPS), "per token"),
        (sglang_layer(factor=0.0, factor_in_weights=True), "routed_scaling_factor"),
        (sglang_layer(grouped=True, num_expert_group=3, topk_group=2), "does not divide"),
        (HashLayer("cpu", 16, 4, 1, "softmax", 1.5), "per token"),
        (vllm_layer(zero_expert_type="copy"), "wanted identity"),
        (vllm_layer(biased=True), "ignores the layer's correction bias"),
        (vllm_layer(image_bias=True), "image bias"),
        (vllm_layer(hashed=True), "token table"),
        (vllm_layer("GroupedTopKRouter", shared_slots=1, **GROUPS), "fused shared"),
        (vllm_layer("GroupedTopKRouter", grouped=True, num_expert_group=16), "groups of one"),
    ],
)
def test_a_layer_that_we_cannot_reproduce_is_left_with_the_reason(layer, reason):
    assert reason in make_routers().decide(layer)


def test_a_model_is_logged_once_and_its_calls_add_nothing(caplog):
    routers, plain, custom = make_routers(), sglang_layer(), sglang_layer(left=OWN)
    layers = {"l.0.topk": plain, "l.1.topk": custom, "l.2.topk": plain}
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            routers.report("Net", [(name, routers.decide(each)) for name, each in layers.items()])
        assert isinstance(routers.find(plain), Router) and routers.find(custom) is None
    (line,) = caplog.messages
    assert line.startswith("moe-router in Net took l.{0,2}.topk for <Router: 4 of 16 experts")
    assert line.endswith("left l.{1}.topk: " + OWN)


def test_sglangs_gpu_softmax_keeps_the_models_bias():
    layer = sglang_layer("cuda", biased=True)
    assert layer.rule().routing["use_correction_bias"] and layer.differs_from_sglang()


GATE = Service("exact gate", "cpu", ("hidden_states", "gate_logits", "gate_in_place"), 16)


def test_only_a_gates_router_asks_for_the_exact_gate():
    routers = make_routers(exact_gate=True)
    gate, selection = routers.decide(GATE), routers.decide(vllm_layer())
    assert gate.config["exact_gate"] and gate.serves("gate_logits")
    assert not selection.config.get("exact_gate") and not selection.serves("hidden_states")


@pytest.fixture(scope="module")
def released_backend(tmp_path_factory):
    """The template, which serves none of what came after ABI 1.0."""
    library = tmp_path_factory.mktemp("backend") / "libmoe_router_template.so"
    api = ROOT / "plugin_api"
    options = "-shared", "-fPIC", '-DBACKEND_NAME="template"', f"-I{api}/include"
    subprocess.check_call(["cc", *options, *api.glob("template/*.c"), "-lm", "-o", library])
    return str(library)


@pytest.mark.parametrize(
    ("layer", "lacking"),
    [
        (Service("plan", "cpu", ("plan",)), "plan"),
        (GATE, "gate"),
        (vllm_layer(custom=Custom((("scoring_func", "sparsemixer"), ("top_k", 2)))), "sparsemixer"),
        (vllm_layer("ZeroExpertRouter", zero_expert_type="identity"), "expert_map"),
        (sglang_layer(per_rank_slots=1, finish=Finish()), "expert_map"),
    ],
)
def test_what_a_released_backend_lacks_is_left_and_it_still_selects(
    layer, lacking, released_backend
):
    routers = make_routers(backend=released_backend, exact_gate=True)
    assert lacking in routers.decide(layer)
    assert isinstance(routers.decide(vllm_layer()), Router)


@pytest.fixture
def modules(monkeypatch):
    source, importer = ModuleType("engine"), ModuleType("importer")
    source.pick = importer.pick = lambda logits, new_flag=1: logits
    for module in (source, importer):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return source, importer


def test_a_hook_reaches_modules_that_imported_the_function_by_name(modules):
    hooking.hook("engine:pick", lambda original, logits: original(logits) + 1, ["logits"])
    assert [module.pick(1) for module in modules] == [2, 2]
    assert hooking.new_parameters(modules[0].pick, ["logits"]) == {"new_flag": 1}


@pytest.mark.parametrize(
    ("target", "cause"),
    [("engine:gone", "gone"), ("engine.gone:pick", "gone"), ("engine:pick", "no parameter bias")],
)
def test_a_hook_that_is_missing_or_has_changed_is_refused(target, cause, modules):
    with pytest.raises(UnsupportedError, match=cause):
        hooking.hook(target, print, ["logits", "bias"])


def test_a_name_that_only_a_feature_needs_turns_that_feature_off(modules, monkeypatch, caplog):
    monkeypatch.setattr(hooking, "features_off", {})
    assert hooking.optional("picking", "engine:gone", "engine:pick") is modules[0].pick
    assert not hooking.hook("engine:pick", print, ["bias"], feature="biased picking")
    make_routers().report_features_off(hooking.features_off)
    assert caplog.messages == [
        "moe-router does without biased picking: engine:pick has no parameter bias"
    ]


def test_a_step_faults_no_pages_wherever_its_frames_fall(monkeypatch):
    def faults_of_calls(depth):
        if depth:
            return faults_of_calls(depth - 1)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(200):
            small_call()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    def small_call():
        pass

    # As wide as the recursion's frames, so that at some depth it is the one that does not fit.
    small_call.__code__ = small_call.__code__.replace(co_stacksize=32)
    worker = ModuleType("some_worker")
    worker.step = faults_of_calls
    monkeypatch.setitem(sys.modules, worker.__name__, worker)
    frames.install("some_worker:step")
    frames.install("a_worker_that_is_not_imported:step")

    assert max(map(worker.step, range(400))) < 100
    assert "room for a step's Python frames" not in hooking.features_off
