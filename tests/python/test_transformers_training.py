"""A patched model trains like the unpatched one. test_families.py compares every family."""

import copy
import runpy

import pytest
import tokenizers
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from moe_router.transformers import Routes, patch, record, replay
from ranks import on_two_ranks
from support import ROOT
from tiny_models import (
    EXPERTS,
    GATES,
    VOCABULARY,
    assert_same_gradients,
    loss_of,
    random_routes,
    take_gradients,
    tiny_model,
    token_ids,
    with_lora,
)

pytestmark = pytest.mark.usefixtures("one_thread")


def in_full(model):
    return model


def with_frozen_routers(model):
    for name, module in model.named_modules():
        if name in GATES:
            module.requires_grad_(False)
    return model


def with_lora_on_attention(model):
    return with_lora(model, target_modules=["o_proj"])


def with_lora_on_routers_and_experts(model):
    parameters = ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]
    return with_lora(model, target_modules=["o_proj"], target_parameters=parameters)


def checkpointed(model, reentrant=False):
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


def checkpointed_reentrantly_with_lora(model):
    return with_lora_on_attention(checkpointed(model, reentrant=True))


def trained(model, **options):
    """The gradients of the third step of plain SGD."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.05)
    for _ in range(3):
        optimizer.step()
        optimizer.zero_grad()
        loss_of(model, **options).backward()
    return take_gradients(model)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    "prepare",
    [
        in_full,
        with_frozen_routers,
        with_lora_on_attention,
        with_lora_on_routers_and_experts,
        checkpointed,
        checkpointed_reentrantly_with_lora,
    ],
)
def test_a_patched_model_trains_like_the_unpatched_one(model_type, patch_first, prepare):
    model = tiny_model(model_type, with_head=True, num_hidden_layers=2, first_k_dense_replace=0)
    wanted = trained(prepare(copy.deepcopy(model)))
    if not patch_first:
        model = prepare(model)
    patched = patch(model)
    assert len(patched.taken) == len(patched.experts_taken) == 2
    assert_same_gradients(trained(prepare(model) if patch_first else model), wanted)


@pytest.mark.parametrize("prepare", [in_full, checkpointed])
def test_the_auxiliary_loss_reaches_the_routers(prepare):
    model = prepare(tiny_model("mixtral", with_head=True, router_aux_loss_coef=1.0))
    without = trained(copy.deepcopy(model))
    wanted = trained(copy.deepcopy(model), output_router_logits=True)
    name = f"{GATES[0]}.weight"
    assert not torch.allclose(wanted[name], without[name], atol=1e-3)
    patch(model)
    assert_same_gradients(trained(model, output_router_logits=True), wanted)


def auxiliary_loss(router_logits, ids, mask):
    scores = torch.cat([logits.softmax(-1)[mask] for logits in router_logits])
    counts = torch.cat([each.flatten(0, 1)[mask] for each in ids]).flatten().bincount(None, EXPERTS)
    return EXPERTS * (counts / len(scores)) @ scores.mean(0)


@pytest.mark.parametrize(
    "model_type", ["mixtral", "dbrx", "jetmoe", "laguna", "qwen3_vl_moe", "ernie4_5_vl_moe"]
)
def test_under_replay_the_auxiliary_loss_counts_the_experts_that_ran(model_type):
    model = tiny_model(model_type, with_head=True)
    patch(model)
    mask = torch.arange(7) < torch.tensor([[7], [4]])
    with torch.no_grad(), record(model) as own:
        model(token_ids())
    routes = Routes({name: (ids + 1) % 5 for name, ids in own.ids.items()})
    with replay(model, routes):
        output = model.forward(token_ids(), attention_mask=mask, output_router_logits=True)
    wanted = auxiliary_loss(output.router_logits, routes.ids.values(), mask.flatten())
    torch.testing.assert_close(output.aux_loss, wanted)
    assert type(output.aux_loss) is torch.Tensor
    logits = output.router_logits[0]
    assert torch.equal(logits.softmax(-1).topk(2).indices, copy.deepcopy(logits).topk(2).indices)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_auxiliary_loss_counts_the_same_experts(reentrant):
    model = tiny_model("mixtral", with_head=True, router_aux_loss_coef=1.0).train()
    patch(model)

    def forward(one):
        return one * loss_of(model, output_router_logits=True)

    found = []
    for call in (forward, lambda one: checkpoint(forward, one, use_reentrant=reentrant)):
        with replay(model, random_routes()):
            loss = call(torch.ones((), requires_grad=True))
        loss.backward()
        found.append(take_gradients(model))
    assert_same_gradients(*found, 1e-5)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3", "granitemoe"])
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bf16 weights"])
def test_it_trains_in_bf16(model_type, autocast):
    """One layer, since a token that a tie sends elsewhere changes every later layer's routes."""
    model = tiny_model(model_type, with_head=True, num_hidden_layers=1, first_k_dense_replace=0)
    model = model.train() if autocast else model.train().bfloat16()

    def gradients():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model)
        loss.backward()
        return take_gradients(model)

    wanted = gradients()
    patch(model)
    assert_same_gradients(gradients(), wanted, 0.05)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_trains_compiled_between_replayed_steps(backend):
    model = checkpointed(tiny_model("minimax_m2", with_head=True, num_hidden_layers=1)).train()
    model.disable_input_require_grads()
    loss_of(model).backward()
    wanted = take_gradients(model)
    patch(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with replay(compiled, random_routes(names=GATES[:1])):
        loss = loss_of(compiled)
    loss.backward()
    assert not torch.allclose(take_gradients(model)["lm_head.weight"], wanted["lm_head.weight"])
    loss_of(compiled).backward()
    assert_same_gradients(take_gradients(model), wanted)


def replayed_gradients(model, sequences):
    with replay(model, random_routes(batch=4)[sequences]):
        loss = loss_of(model, token_ids(batch=4)[sequences])
    loss.backward()
    return take_gradients(getattr(model, "module", model))


def run_rank(rank):
    model = checkpointed(tiny_model("minimax_m2", with_head=True)).train()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    assert patch(parallel).taken == GATES
    with torch.no_grad(), record(parallel) as routes:
        parallel(token_ids())
    assert tuple(routes.ids) == GATES
    return replayed_gradients(parallel, slice(2 * rank, 2 * rank + 2))


def test_two_ranks_replay_to_the_gradients_of_one_process(tmp_path):
    model = tiny_model("minimax_m2", with_head=True).train()
    patch(model)
    wanted = replayed_gradients(model, slice(None))
    for found in on_two_ranks(run_rank, tmp_path):
        assert_same_gradients(found, wanted, 1e-5)


@pytest.fixture
def model_folder(tmp_path):
    model = tiny_model("granitemoe", with_head=True, router_aux_loss_coef=0.01)
    model.save_pretrained(tmp_path)
    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="2")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="0", eos_token="1"
    ).save_pretrained(tmp_path)
    return str(tmp_path)


def example(name):
    return runpy.run_path(str(ROOT / "python" / "examples" / name))


def test_the_load_example_draws_a_picture(model_folder, tmp_path):
    example("plot_load.py")["main"](ROOT / "LICENSE", tmp_path / "load.png", model_folder)
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_lowers_its_loss(model_folder, capsys):
    example("train_on_routes.py")["main"](model_folder)
    losses = [float(line.split()[3][:-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3
    assert losses == sorted(set(losses), reverse=True)


@pytest.mark.parametrize(
    "options", [{}, {"num_iterations": 2, "beta": 0.1}, {"mask_truncated_completions": True}]
)
def test_the_grpo_example_scores_each_completion_on_its_own_routes(model_folder, options):
    """Nothing is learnt, so any drift would be another token's route."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    recipe = example("train_grpo.py")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    patch(model)
    settings = {"use_cpu": True, "bf16": False, "save_strategy": "no", "logging_steps": 1}
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2}
    prompts = [" ".join(map(str, row[: 2 + i].tolist())) for i, row in enumerate(token_ids(4))]
    trainer = recipe["ReplayGRPOTrainer"](
        model,
        recipe["shorter_is_better"],
        trl.GRPOConfig(
            model_folder,
            learning_rate=0,
            num_generations=2,
            max_completion_length=40,
            **settings | sizes | options,
        ),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
    )
    trainer.train()
    steps = trainer.state.log_history[:-1]
    assert [step["drift"] for step in steps] == [0, 0]
    assert 0 < steps[0]["completions/clipped_ratio"] < 1
    assert steps[0]["grad_norm"] > 0


def test_the_grpo_example_runs_with_lora(model_folder, capsys):
    pytest.importorskip("trl")
    example("train_grpo.py")["main"](model_folder)
    assert capsys.readouterr().out.count("'drift'") == 2
