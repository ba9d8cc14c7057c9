"""The whole of vLLM, through `vllm serve` on a CPU."""

import importlib.util

import checkpoints
import pytest
from engine_support import serve

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("vllm._C_AVX2"), reason="this vLLM has no CPU kernels"
)
slow = pytest.mark.slow
EAGER, TWO_RANKS = "--enforce-eager", "--tensor-parallel-size=2"


@pytest.mark.parametrize(
    ("checkpoint", "options"),
    [
        ("minimax_m2 block-fp8", [EAGER]),
        pytest.param("gpt_oss mxfp4", [EAGER], marks=slow),
        pytest.param("glm4_moe int4", [EAGER], marks=slow),
        pytest.param("minimax_m2 block-fp8", [], marks=slow, id="compiled"),
        pytest.param("minimax_m2 block-fp8", [EAGER, TWO_RANKS], marks=slow),
        pytest.param("gpt_oss mxfp4", [EAGER, TWO_RANKS], marks=slow),
        pytest.param("glm4_moe int4", [EAGER, TWO_RANKS], marks=slow),
        pytest.param("glm4_moe nvfp4", [EAGER, TWO_RANKS, "--enable-expert-parallel"], marks=slow),
    ],
    indirect=["checkpoint"],
    ids=str,
)
def test_it_serves_the_logits_of_the_decoded_weights(checkpoint, options, tmp_path):
    process, result = serve("vllm", checkpoint.folder, tmp_path, *options)
    assert result, process.stdout
    assert "for <experts, cpu_" in process.stdout and "for <Router: 3 of 8" in process.stdout
    checkpoints.assert_same_logprobs(checkpoint, result["sequence"], result["sequence_logprobs"])
