"""The whole of SGLang, serving tiny models on a CPU."""

import checkpoints
import pytest
from engine_support import serve

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("checkpoint", "options"),
    [
        ("minimax_m2 block-fp8", []),
        pytest.param("gpt_oss mxfp4", [], marks=slow),
        pytest.param("glm4_moe int4", [], marks=slow),
        pytest.param("minimax_m2 block-fp8", ["tp_size=2"], marks=slow),
        pytest.param("gpt_oss mxfp4", ["tp_size=2"], marks=slow),
        pytest.param("glm4_moe int4", ["tp_size=2"], marks=slow),
        pytest.param("glm4_moe nvfp4", ["tp_size=2", "ep_size=2"], marks=slow),
    ],
    indirect=["checkpoint"],
    ids=str,
)
def test_it_serves_the_logits_of_the_decoded_weights(checkpoint, options, tmp_path):
    process, result = serve("sglang", checkpoint.folder, tmp_path, 'dtype="bfloat16"', *options)
    assert result, process.stdout
    assert "for <experts, cpu_" in process.stdout and "for <Router: 3 of 8" in process.stdout
    checkpoints.assert_same_logprobs(checkpoint, result["sequence"], result["sequence_logprobs"])


@slow
def test_it_generates_the_same_tokens_with_the_adapter(minimax_m2, exact_gate_config, tmp_path):
    native_run, native = serve("sglang", minimax_m2, tmp_path, config="")
    our_run, ours = serve("sglang", minimax_m2, tmp_path, config=exact_gate_config)
    assert native, native_run.stdout
    assert ours, our_run.stdout
    assert len(ours["tokens"]) == 32 and ours["tokens"] == native["tokens"]
    assert ours["logprobs"] == pytest.approx(native["logprobs"], abs=1e-4)
    assert "moe-router in" not in native_run.stdout
    (line,) = [line for line in our_run.stdout.splitlines() if "moe-router in" in line]
    assert "took model.layers.{0,1}.block_sparse_moe.topk for <Router: 4 of 16 experts" in line
    assert "took model.layers.{0,1}.block_sparse_moe.gate for <exact gate" in line


@slow
def test_a_backend_that_refuses_in_the_worker_stops_it_at_start_up(minimax_m2, tmp_path):
    config = tmp_path / "router.yaml"
    config.write_text("backend: cpu_generic\nbackend_options: {max_isa: abacus}\n")
    process, result = serve("sglang", minimax_m2, tmp_path, config=config)
    assert process.returncode != 0 and result is None
    assert "abacus" in process.stdout and "Load weight end" not in process.stdout
