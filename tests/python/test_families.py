"""Holds the host's table of families, and the adapter's, to the installed transformers."""

import contextlib
import copy
import dataclasses
import re
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

import moe_router
from moe_router.transformers import patch, record, replay
from moe_router.transformers._blocks import is_block
from moe_router.transformers._kinds import kind_name
from support import randn
from tiny_models import (
    assert_same_gradients,
    counts_experts,
    described,
    experts_calls,
    moe_model_types,
    nested_classes,
    take_gradients,
    tiny_model,
    token_ids,
)

pytestmark = pytest.mark.usefixtures("one_thread")

# The program itself, since starting Python for each of many calls would take longer than they do.
COMMAND = Path(moe_router._native.__file__).parent / "bin" / "moe-router"
REFUSED = {
    "doge": "product keys",
    "nllb-moe": "capacity",
    "switch_transformers": "capacity",
    "vitpose_backbone": "caller names its expert",
}
SERVED = [name for name in moe_model_types() if name not in REFUSED]
# Between them: a hash layer, stacked biases, an expert scale, a gate's bias, and a scaled gate.
REPRESENTATIVE = {"deepseek_v4", "ernie4_5_vl_moe", "gemma4", "gpt_oss", "muse_spark"}
TEXT_CLASSES = [
    each
    for name in SERVED
    for each in (CONFIG_MAPPING[name], *nested_classes(CONFIG_MAPPING[name]))
    if counts_experts(each) and each.model_type
]


def run(model, gradients=False):
    torch.manual_seed(0)  # a diffusion model starts from noise
    with torch.set_grad_enabled(gradients):
        return getattr(model, "thinker", model)(input_ids=token_ids())[0]


def layer_of(name):
    return int(
        re.search(r"\d+(?=\.[a-z]|$)", name.rpartition("layers")[2].rpartition("blocks")[2])[0]
    )


def assert_same_when_patched(model, **settings):
    state, wanted = list(model.state_dict()), run(model)
    with patch(model, **settings) as patched:
        assert patched.taken
        assert patched.left == patched.experts_left == {}
        experts = [m for m in model.modules() if hasattr(m, "has_gate") or is_block(m)]
        assert len(patched.experts_taken) == len(experts) > 0
        assert list(model.state_dict()) == state
        with experts_calls() as calls:
            torch.testing.assert_close(run(model), wanted, rtol=1e-4, atol=1e-5)
        assert bool(calls) != getattr(experts[0], "has_post_expert_norm", False)
    return patched


@pytest.fixture(scope="module")
def model(request):
    return tiny_model(request.param, with_head=True)


def each_family(quick=SERVED):
    """Every list has the same order, so pytest builds each model once for all the tests."""
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in SERVED]
    return pytest.mark.parametrize("model", cases, indirect=True, scope="module")


def test_the_scan_finds_the_families():
    assert {"mixtral", "llama4", "dbrx", "gemma4", "sarvam_moe", *REFUSED} <= set(moe_model_types())
    assert REPRESENTATIVE.issubset(SERVED)


@pytest.mark.parametrize(("model_type", "reason"), REFUSED.items())
def test_a_rule_that_we_cannot_express_is_refused_by_name(model_type, reason):
    with pytest.raises(moe_router.UnsupportedError, match=f"{model_type[:4]}.*{reason}"):
        described(CONFIG_MAPPING[model_type]())


@each_family()
def test_patching_changes_neither_the_output_nor_the_state(model):
    assert_same_when_patched(model)


@each_family(quick=REPRESENTATIVE)
def test_exact_gates_give_the_same_output(model):
    patched = assert_same_when_patched(model, exact_gate=True)
    has_no_matrix = model.config.model_type in ("dbrx", "zaya")
    assert patched.gates_taken == (() if has_no_matrix else patched.taken)


@each_family(quick=REPRESENTATIVE)
def test_patching_changes_no_gradient(model):
    def gradients():
        output = run(model, gradients=True)
        output.backward(randn(*output.shape))
        return take_gradients(model)

    wanted = gradients()
    with patch(model):
        assert_same_gradients(gradients(), wanted, 1e-3)


@each_family()
def test_replay_decides_the_experts(model):
    with patch(model) as patched:
        with record(model) as routes:
            wanted = run(model)
        with replay(model, routes):
            assert torch.equal(run(model), wanted)
        routes.ids = {name: (ids + 1) % 8 for name, ids in routes.ids.items()}
        with replay(model, routes):
            assert not torch.allclose(run(model), wanted, rtol=1e-4, atol=1e-5)
    assert {ids.shape[:2] for ids in routes.ids.values()} == {token_ids().shape}
    layers = sorted({layer_of(name) for name in routes.ids if name in patched.taken})
    assert layers == described(model.config, layers[0])[1]["moe_layers"]


@each_family(quick=REPRESENTATIVE)
def test_a_router_returns_the_same_types_in_bf16(model):
    model = copy.deepcopy(model).bfloat16()
    for name, module in model.named_modules():
        in_f32 = kind_name(module) or name.endswith(("forget_gate_proj", "message_gate_proj"))
        if in_f32 and model.config.model_type.startswith("inkling2"):
            module.float()  # as loading keeps them
    types = []
    with patch(model) as patched:
        assert patched.left == {}
        for name in patched.taken:
            model.get_submodule(name).register_forward_hook(
                lambda _module, _inputs, output: types.append(
                    [getattr(x, "dtype", None) for x in output]
                )
            )
        run(model)
    half = len(types)
    run(model)
    assert types[:half] == types[half:] != []


def gate_inputs_and_picks(model):
    """By layer: what the command takes as INPUT, and the ids that the model picked from it."""
    inputs, names = {}, {}

    def keep(name, key, tensor):
        inputs.setdefault(name, {key: tensor.flatten(0, -2).clone()})

    with patch(model) as patched, record(model) as routes, contextlib.ExitStack() as hooks:
        for name in patched.taken:
            router = model.get_submodule(name)
            if hasattr(router, "router_mlp"):  # Zaya has no gate matrix
                hook = router.register_forward_hook(
                    lambda _module, _given, output, name=name: keep(name, "logits", output[0])
                )
            else:
                hook = getattr(router, "proj", router).register_forward_pre_hook(
                    lambda _module, given, name=name: keep(name, "hidden_states", given[0])
                )
            hooks.enter_context(hook)
        run(model)
    for name in inputs:
        names[layer_of(name)] = name  # JetMoE's MLP router runs after its attention's
    return {layer: (inputs[name], routes.ids[name].flatten(0, 1)) for layer, name in names.items()}


@pytest.mark.parametrize("publishers_names", [True, False])
@each_family(quick=REPRESENTATIVE)
def test_the_command_routes_a_saved_layer_as_the_model_does(model, publishers_names, tmp_path):
    folder, given, output = tmp_path / "model", tmp_path / "given", tmp_path / "output"
    shard_size = "200KB" if publishers_names else "1GB"
    model.save_pretrained(folder, save_original_format=publishers_names, max_shard_size=shard_size)
    layers = gate_inputs_and_picks(model)
    hashed = described(model.config, max(layers))[1]["hash_layers"]
    for layer in {max(layers), *hashed[:1]}:
        inputs, wanted = layers[layer]
        save_file(inputs | ({"token_ids": token_ids().flatten()} if hashed else {}), given)
        call = [COMMAND, "route", folder, given, "--layer", str(layer), "--output", output]
        done = subprocess.run(call, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert torch.equal(load_file(output)["ids"][:, : wanted.shape[1]], wanted)


def flags_to_flip():
    for name in SERVED:
        for each in (CONFIG_MAPPING[name], *nested_classes(CONFIG_MAPPING[name])):
            if "norm_topk_prob" in {field.name for field in dataclasses.fields(each)}:
                yield name, {"norm_topk_prob": not each.norm_topk_prob}
                break


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *flags_to_flip(),
        ("axk2", {"n_group": None, "topk_group": None}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid"}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": False}),
        (
            "dbrx",
            {
                "ffn_config": {
                    "hidden_size": 32,
                    "ffn_hidden_size": 16,
                    "moe_top_k": 2,
                    "moe_normalize_expert_weights": None,
                }
            },
        ),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v4", {"scoring_func": "sigmoid"}),
        ("inkling2", {"scoring_func": "sqrtsoftplus"}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("mixtral", {"norm_topk_prob": False, "routed_scaling_factor": 3.0, "n_group": 2}),
    ],
    ids=str,
)
def test_other_settings_give_the_same_output_too(model_type, changes):
    assert_same_when_patched(tiny_model(model_type, **changes))


def assert_read_as_transformers_reads(config_class, keys):
    """`keys` alone must mean what the full config that transformers makes of them means."""
    needed = {"enable_moe_block": True, "top_k_experts": 2, "pyramid_num_routed": [4] * 42}
    if "vision" not in config_class.model_type:
        del needed["pyramid_num_routed"]
    if not hasattr(config_class, "top_k_experts"):
        del needed["enable_moe_block"], needed["top_k_experts"]
    for name in ("num_experts", "n_routed_experts", "num_experts_per_tok"):
        if getattr(config_class, name, 0) is None:
            needed[name] = 2
    if config_class.model_type == "hunyuan_v1_moe" and "num_local_experts" not in keys:
        needed["num_experts"] = 32
    if config_class.model_type == "deepseek_ocr2_text":
        needed["mlp_layer_types"] = ["sparse"] * 32
    own_name = config_class.attribute_map.get
    given = {own_name(name, name) for name in keys}
    keys = {name: needed[name] for name in needed if own_name(name, name) not in given} | keys
    found = described({"model_type": config_class.model_type, **keys})
    wanted = described(config_class(**copy.deepcopy(keys)))
    # A full config has more keys to remark on.
    del found[1]["notes"], wanted[1]["notes"]
    assert found == wanted, keys


@pytest.mark.parametrize("config_class", TEXT_CLASSES, ids=lambda each: each.model_type)
def test_omitted_keys_and_aliases_mean_what_they_mean_to_transformers(config_class):
    assert_read_as_transformers_reads(config_class, {})
    for pair in config_class.attribute_map.items():
        if re.search(r"(?<!shared_)experts|top_?k$|n_group|scal|norm_topk", " ".join(pair)):
            for name in pair:
                value = (
                    False
                    if "norm" in name
                    else 2.5
                    if "scal" in name
                    else 4
                    if "group" in name
                    else 16
                )
                assert_read_as_transformers_reads(config_class, {name: value})


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("axk1", {"first_k_dense_replace": 3, "moe_layer_freq": 2}),
        ("cohere2_moe", {"first_k_dense_replace": 2}),
        ("deepseek_v4", {"num_hash_layers": 5}),
        ("dots3_note_text", {"moe_layer_freq": [1, 0] * 23}),
        ("ergo", {"num_dense_blocks": 4}),
        ("kimi_linear", {"first_k_dense_replace": 0}),
        ("llama4_text", {"interleave_moe_layer_step": 3}),
        ("minimax_m3_vl_text", {"moe_layer_freq": [0, 1, 1] * 20}),
        ("nemotron_h", {"hybrid_override_pattern": "M-E*EE"}),
        ("step3p5", {"moe_layers_enum": "1,2, 40"}),
        ("step3p5", {"moe_layer_freq": [1, 0, 1] * 15}),
    ],
    ids=str,
)
def test_publishers_layer_keys_mean_what_they_mean_to_transformers(model_type, keys):
    assert_read_as_transformers_reads(CONFIG_MAPPING[model_type], keys)
