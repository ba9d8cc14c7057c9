"""Quantized checkpoints stay packed, and give the logits of the same weights decoded."""

import copy
import dataclasses

import pytest
import torch
import transformers

from moe_router import InvalidArgumentError, UnsupportedError
from moe_router.transformers import patch, record, unpatch
from quantized_checkpoints import FORMATS, compressed, draw, edit_config, edit_weights, write
from tiny_models import (
    assert_same_gradients,
    experts_calls,
    generate,
    loss_of,
    take_gradients,
    tiny_model,
    token_ids,
)

pytestmark = pytest.mark.usefixtures("one_thread", "no_grad")

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96}
ONE = "model.layers.0.mlp.experts.1.up_proj.weight"
PUBLISHED = {"gpt-oss": "gpt_oss", "Llama 4 FP8": "llama4_text", "DeepSeek-V4": "deepseek_v4"}


def checkpoints(folder, name, model_type="qwen3_moe", **changes):
    sizes = SIZES | {"moe_intermediate_size": 96} | changes
    model = tiny_model(model_type, with_head=True, **sizes)
    is_transposed = model_type in ("gpt_oss", "llama4_text")
    return write(
        model, FORMATS.get(name, name) if isinstance(name, str) else name, folder, is_transposed
    )


def load(folder, ours=True, **options):
    options |= {"experts_implementation": "moe_router"} if ours else {}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def assert_same_logits(model, decoded, **tolerances):
    tolerances = {"rtol": 1e-4, "atol": 1e-4} | tolerances
    torch.testing.assert_close(model(token_ids()).logits, decoded(token_ids()).logits, **tolerances)


def assert_stays_packed(decoded, quantized):
    model, decoded = load(quantized), load(decoded, ours=False)
    weights = [x for name, x in model.named_parameters() if ".experts." in name and x.ndim == 3]
    assert {x.element_size() for x in weights if x.numel() > 12 * 64 * 16} == {1}
    with experts_calls() as calls:
        assert_same_logits(model, decoded)
    assert calls
    return model, decoded


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_stays_packed(name, tmp_path):
    assert_stays_packed(*checkpoints(tmp_path, name, PUBLISHED.get(name, "qwen3_moe")))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("minimax_m2", "block FP8"),  # w1, w3 and w2
        ("nemotron_h", "NVFP4"),  # no gate
        ("granitemoe", "channel FP8, CT"),  # stacks of gate and up
        (
            "granitemoe",
            dataclasses.replace(FORMATS["block FP8"], block=(128, 128)),
        ),  # a shared block
        ("gpt_oss", "block FP8"),  # transposed and interleaved
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_each_layout_stays_packed(model_type, name, tmp_path):
    sizes = {"num_hidden_layers": 4} if model_type == "nemotron_h" else {}
    assert_stays_packed(*checkpoints(tmp_path, name, model_type, **sizes))


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "step3p7", "inkling2"])
def test_stacks_that_transformers_converts_stay_packed(model_type, tmp_path):
    """It transposes, concatenates and interleaves them."""
    model = tiny_model(model_type, with_head=True)
    decoded, quantized = write(model, FORMATS["channel FP8, CT"], tmp_path)
    ours = type(model).from_pretrained(quantized, experts_implementation="moe_router")
    assert torch.float8_e4m3fn in {each.dtype for each in ours.parameters()}
    assert_same_logits(ours, type(model).from_pretrained(decoded))


def test_zero_points_of_zero_are_none(tmp_path):
    decoded, quantized = checkpoints(tmp_path, "channel FP8, CT")
    zeros = {f"{ONE}_zero_point": torch.zeros(96, 1, dtype=torch.float8_e4m3fn)}
    edit_weights(quantized, lambda tensors: tensors.update(zeros))
    assert_stays_packed(decoded, quantized)


def test_llama_4_may_have_a_matrix_for_each_expert(tmp_path):
    decoded, quantized = checkpoints(tmp_path, "Llama 4 FP8", "llama4_text")

    def unstack(tensors):
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "experts.down_proj"))]:
            stem, _, fused = key.rpartition(".")
            names = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
            stack, scales = tensors.pop(key), tensors.pop(f"{key}_weight_scale")
            for expert, matrix in enumerate(stack):
                for name, part in zip(names, matrix.T.chunk(len(names)), strict=True):
                    tensors[f"{stem}.{expert}.{name}.weight"] = part.contiguous()
                    tensors[f"{stem}.{expert}.{name}.weight_scale"] = scales[expert].clone()

    edit_weights(quantized, unstack)
    assert_stays_packed(decoded, quantized)


def test_a_checkpoint_whose_config_does_not_mention_it_is_decoded_all_the_same(tmp_path):
    """ModelOpt's older ones say so in a file of their own."""
    decoded, quantized = checkpoints(tmp_path, "tensor FP8")
    edit_config(quantized, quantization_config=None)
    assert_stays_packed(decoded, quantized)


def test_experts_that_the_contract_lacks_are_expanded_with_a_word(tmp_path, caplog):
    decoded, quantized = checkpoints(tmp_path, "int4, CT", hidden_act="mish")
    model = load(quantized)
    assert "expands the weights of model.layers.0.mlp.experts" in caplog.text
    assert_same_logits(model, load(decoded, ours=False))
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(load(tmp_path / "again", ours=False), model)


def test_a_load_that_does_not_name_us_is_transformers_own(tmp_path):
    _, quantized = checkpoints(tmp_path, "MXFP8")
    model = transformers.AutoModelForCausalLM.from_pretrained(quantized)
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.float32


@pytest.mark.parametrize("name", ["gpt-oss", "Llama 4 FP8"])
def test_a_packed_model_is_an_ordinary_one(name, tmp_path):
    model, decoded = assert_stays_packed(*checkpoints(tmp_path, name, PUBLISHED[name]))
    assert torch.equal(generate(model), generate(decoded))
    patched = patch(model, backend="cpu_generic")
    assert (len(patched.experts_taken), patched.experts_left) == (len(patched.taken), {})
    with record(model):
        assert_same_logits(model, decoded)
    unpatch(model)
    model.set_experts_implementation("eager")
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.save(model, tmp_path / "whole")
    for each in (
        compiled,
        copy.deepcopy(model),
        torch.load(tmp_path / "whole", weights_only=False),
    ):
        assert_same_logits(each, decoded)
    types = {name: x.dtype for name, x in model.named_parameters() if ".experts." in name}
    assert model.to(torch.bfloat16)(token_ids()).logits.isfinite().all()
    assert types.items() <= {name: x.dtype for name, x in model.named_parameters()}.items()
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize("name", ["gpt-oss", "Llama 4 FP8", "NVFP4"])
def test_gradients_pass_through_packed_experts(name, tmp_path):
    model, decoded = assert_stays_packed(
        *checkpoints(tmp_path, name, PUBLISHED.get(name, "qwen3_moe"))
    )
    with torch.enable_grad():
        for each in (model, decoded):
            loss_of(each).backward()
    found, wanted = take_gradients(model), take_gradients(decoded)
    assert_same_gradients(
        found, {key: x for key, x in wanted.items() if ".experts." not in key}, 1e-3
    )


def test_a_hook_on_packed_experts_activation_runs(tmp_path):
    model, decoded = assert_stays_packed(*checkpoints(tmp_path, "int4, CT"))
    for each in (*model.modules(), *decoded.modules()):
        if hasattr(each, "is_transposed"):
            each.act_fn.register_forward_hook(lambda *call: 2 * call[2])
    assert_same_logits(model, decoded)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed("int", 4, symmetric=False), "zero points"),
    ],
)
def test_other_formats_are_refused_by_name(settings, cause, tmp_path):
    tiny_model("qwen3_moe", with_head=True).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(UnsupportedError, match=cause):
        load(tmp_path)


def other_size(tensors):
    for key in [
        key for key in tensors if "experts" in key and key.endswith("up_proj.weight_packed")
    ]:
        parts, _ = draw(FORMATS["int4, CT"], (32, 64))
        tensors.update({key.removesuffix("_packed") + end: x.clone() for end, x in parts.items()})


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (
            lambda x: x.update({f"{ONE}_zero_point": torch.ones(96, 2)}),
            UnsupportedError,
            "zero point",
        ),
        (lambda x: x.update({f"{ONE}_g_idx": torch.ones(64).int()}), UnsupportedError, "g_idx"),
        (lambda x: x.pop(f"{ONE}_scale"), InvalidArgumentError, "scales are missing"),
        (lambda x: x.update({f"{ONE}_scale": torch.ones(96, 5)}), InvalidArgumentError, "no block"),
        (other_size, InvalidArgumentError, r"\[12, 32, 64\], and the config wants"),
    ],
)
def test_a_broken_checkpoint_is_refused_when_it_is_loaded(change, error, cause, tmp_path):
    _, quantized = checkpoints(tmp_path, "int4, CT")
    edit_weights(quantized, change)
    with pytest.raises(error, match=cause):
        load(quantized)
