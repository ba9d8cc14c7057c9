"""The routes that the whole of SGLang returns for a tiny MiniMax-M2, replayed in transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from engine_support import run_isolated
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from moe_router.transformers import Routes, patch, replay


class Lora(torch.nn.Module):
    """Written out, since SGLang's environment has no PEFT."""

    def __init__(self, weight, rank=4):
        super().__init__()
        self.down = torch.nn.Parameter(torch.randn(rank, weight.shape[1]) / rank)
        self.up = torch.nn.Parameter(torch.zeros(weight.shape[0], rank))

    def forward(self, weight):
        return weight + self.up @ self.down


@pytest.fixture(scope="module")
def rollout(minimax_m2, tmp_path_factory):
    result = tmp_path_factory.mktemp("rollout") / "result.json"
    script = Path(__file__).with_name("serve_sglang.py")
    process = run_isolated(
        script, minimax_m2, result, "--routes", MOE_ROUTER_CONFIG="auto", TRITON_INTERPRET="0"
    )
    assert result.exists(), process.stdout
    return json.loads(result.read_text())


@pytest.fixture
def model(minimax_m2):
    model = transformers.AutoModelForCausalLM.from_pretrained(minimax_m2, dtype="float32")
    # SGLang has these norms only with `use_qk_norm`, and then needs a GPU.
    for layer in model.model.layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()
    assert patch(model).left == {}
    return model


def replayed_logprobs(model, rollout):
    """Those of the generated tokens, from one batch that is padded on the left."""
    sequences = [torch.tensor(each) for each in rollout["sequences"]]
    tokens = pad_sequence(sequences, batch_first=True, padding_value=-1, padding_side="left")
    mask, tokens = tokens >= 0, tokens.clamp(min=0)
    routes = Routes.from_engine(model, rollout["routes"], mask)
    with replay(model, routes) as drift:
        logits = model(
            tokens, attention_mask=mask, position_ids=mask.cumsum(1) - mask.long()
        ).logits
    assert list(drift.forced.values()) == [mask.sum() - len(sequences)] * 2
    logprobs = logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    return logprobs[:, -len(rollout["tokens"]) // len(sequences) :].flatten(), drift


def test_the_model_agrees_with_the_engine_on_its_routes_and_probabilities(model, rollout):
    logprobs, drift = replayed_logprobs(model, rollout)
    assert drift.rate == 0
    torch.testing.assert_close(logprobs, torch.tensor(rollout["logprobs"]), rtol=0, atol=1e-3)


def test_a_lora_step_on_the_engines_routes_lowers_the_loss(model, rollout):
    torch.manual_seed(0)
    for layer in model.requires_grad_(False).model.layers:
        for module in (layer.self_attn.v_proj, layer.mlp.gate):
            parametrize.register_parametrization(module, "weight", Lora(module.weight))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 2e-3)
    with torch.enable_grad():
        before = -replayed_logprobs(model, rollout)[0].mean()
        before.backward()
    assert model.model.layers[0].mlp.gate.parametrizations.weight[0].up.grad.any()
    optimizer.step()
    logprobs, drift = replayed_logprobs(model, rollout)
    assert -logprobs.mean() < before
    assert drift.rate > 0, "the step should have moved some of the model's own picks"
