"""The whole of SGLang, serving a tiny MiniMax-M2 on a CPU."""

import json
from pathlib import Path

import pytest
from engine_support import run_isolated


@pytest.fixture
def serve(minimax_m2, tmp_path):
    def run(config):
        result = tmp_path / "result.json"
        result.unlink(missing_ok=True)
        process = run_isolated(
            Path(__file__).with_name("serve_sglang.py"),
            minimax_m2,
            result,
            MOE_ROUTER_CONFIG=str(config),
            TRITON_INTERPRET="0",
        )
        return process, json.loads(result.read_text()) if result.exists() else None

    return run


def test_it_generates_the_same_tokens_with_the_adapter(serve, exact_gate_config):
    (native_run, native), (our_run, ours) = serve(""), serve(exact_gate_config)
    assert native, native_run.stdout
    assert ours, our_run.stdout
    assert len(ours["tokens"]) == 32 and ours["tokens"] == native["tokens"]
    assert ours["logprobs"] == pytest.approx(native["logprobs"], abs=1e-4)
    assert "moe-router in" not in native_run.stdout
    (line,) = [line for line in our_run.stdout.splitlines() if "moe-router in" in line]
    assert "took model.layers.{0,1}.block_sparse_moe.topk for <Router: 4 of 16 experts" in line
    assert "took model.layers.{0,1}.block_sparse_moe.gate for <exact gate" in line


@pytest.mark.slow
def test_a_backend_that_refuses_in_the_worker_stops_it_at_start_up(serve, tmp_path):
    config = tmp_path / "router.yaml"
    config.write_text("backend: cpu_generic\nbackend_options: {max_isa: abacus}\n")
    process, result = serve(config)
    assert process.returncode != 0 and result is None
    assert "abacus" in process.stdout and "Load weight end" not in process.stdout
