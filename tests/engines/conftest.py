"""Tests against the real engines. scripts/test-engines runs them, each in its environment."""

import os
import sys

import pytest

# No usage statistics, no probing for this host's address, and no downloads.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",  # runs the engines' Triton kernels on a CPU
    VLLM_TARGET_DEVICE="cpu",
)
os.environ.pop("MOE_ROUTER_CONFIG", None)
pytest.register_assert_rewrite("checkpoints", "engine_support", "sglang_support", "vllm_support")


@pytest.fixture
def our_calls(monkeypatch):
    """The routers that were called. Without it, an adapter that did nothing would pass."""
    from moe_router import Router

    calls = []

    def counted(method):
        def call(router, *args, **kwargs):
            calls.append(router)
            return method(router, *args, **kwargs)

        return call

    for name in ("route", "plan", "logits"):
        monkeypatch.setattr(Router, name, counted(getattr(Router, name)))
    return calls


@pytest.fixture(scope="session")
def exact_gate_config(tmp_path_factory):
    """The adapters do the most with this config."""
    path = tmp_path_factory.mktemp("config") / "router.yaml"
    path.write_text("exact_gate: true\nalways_route: false\n")
    return path


@pytest.fixture(scope="session")
def vllm_config(minimax_m2, exact_gate_config, tmp_path_factory):
    """vLLM with the adapter, as a worker has it."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.plugins import load_general_plugins

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_ROUTER_CONFIG", str(exact_gate_config))
        load_general_plugins()
    config = EngineArgs(
        str(minimax_m2), skip_tokenizer_init=True, enforce_eager=True, dtype="float32"
    ).create_engine_config()
    with set_current_vllm_config(config):
        store = tmp_path_factory.mktemp("distributed") / "store"
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        yield config


@pytest.fixture(scope="session")
def sglang_worker(minimax_m2, exact_gate_config, tmp_path_factory):
    """SGLang with the adapter, as a worker has it."""
    from sglang.srt import distributed, runtime_context
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(
        model_path=str(minimax_m2), device="cpu", attention_backend="torch_native"
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOE_ROUTER_CONFIG", str(exact_gate_config))
        load_plugins()
    store = tmp_path_factory.mktemp("distributed") / "store"
    distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
    distributed.initialize_model_parallel()


@pytest.fixture(autouse=True)
def eager_engine_functions():
    """The engines compile their routing functions, which takes seconds for each set of flags."""
    import torch

    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


@pytest.fixture
def checkpoint(request, tmp_path, monkeypatch):
    """The model and format that the test's parameter names. Its load is logged afresh."""
    import checkpoints

    for engine in ("sglang", "vllm"):
        if hooks := sys.modules.get(f"moe_router._engines.{engine}_hooks"):
            monkeypatch.setattr(hooks._routers, "_said", set())
    return checkpoints.make(request.param, tmp_path)


@pytest.fixture(scope="session")
def minimax_m2(tmp_path_factory):
    """A folder with a tiny MiniMax-M2 of random weights."""
    import torch
    import transformers

    config = transformers.MiniMaxM2Config(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
        rotary_dim=64,
        num_local_experts=16,
        num_experts_per_tok=4,
        scoring_func="sigmoid",
        use_routing_bias=True,
        max_position_embeddings=128,
        bos_token_id=1,
        eos_token_id=2,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    model = transformers.MiniMaxM2ForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp.e_score_correction_bias.normal_(0, 0.2)
    folder = tmp_path_factory.mktemp("minimax_m2")
    model.save_pretrained(folder)
    return folder
