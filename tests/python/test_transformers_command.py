"""The command that times a model, and the chat example."""

import io
import json
import runpy

import pytest
import tokenizers
import transformers

from moe_router.transformers.__main__ import main
from quantized_checkpoints import FORMATS, write
from support import ROOT
from tiny_models import VOCABULARY, experts_calls, tiny_model

pytestmark = pytest.mark.usefixtures("one_thread")

QUICK = ["--rounds", "2", "--batch", "3", "--prefill", "400"]


def add_tokenizer(folder):
    letters = {chr(ord("A") + at): at for at in range(VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="C", fuse_unk=True))
    inner.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"\B\w+"), "")
    template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)
    tokenizer.save_pretrained(folder)
    return str(folder)


def saved(folder, model_type="granitemoe"):
    tiny_model(model_type, with_head=True, num_hidden_layers=2).save_pretrained(folder)
    return add_tokenizer(folder)


@pytest.mark.parametrize("routing_only", [False, True])
def test_it_times_three_tasks_and_compares_perplexity(routing_only, tmp_path, capsys):
    with experts_calls() as calls:
        main([saved(tmp_path), *QUICK, "--json", *["--routing-only"] * routing_only])
    assert bool(calls) != routing_only
    report = json.loads(capsys.readouterr().out)
    assert list(report["tasks"]) == ["decode, 1 sequence", "decode, 3 at once", "prefill of 400"]
    for task in report["tasks"].values():
        rates = task["tokens_per_second"]
        assert rates[task["best_stock"]] == max(rates["eager"], rates["grouped_mm"])
        assert task["speedup_quartiles"][0] > 0
    assert report["perplexity"]["moe-router"] == pytest.approx(report["perplexity"]["eager"], 1e-4)


@pytest.mark.parametrize("against", [[], ["eager"]])
def test_it_times_a_packed_model_alone_or_beside_the_expanded_one(against, tmp_path, capsys):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 32}
    _, folder = write(tiny_model("olmoe", with_head=True, **sizes), FORMATS["MXFP8"], tmp_path)
    main([add_tokenizer(folder), *QUICK, "--against", *against])
    name, *values = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, len(values)) == ("perplexity", 1 + len(against))
    assert float(values[0]) == pytest.approx(float(values[-1]), 1e-3)


def test_a_dense_model_is_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"no layer of .* is served: .*dense"):
        main([saved(tmp_path, "llama")])


def test_the_example_answers_each_question(tmp_path, capsys, monkeypatch):
    folder = saved(tmp_path)
    transformers.GenerationConfig(eos_token_id=list(range(VOCABULARY))).save_pretrained(folder)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello there\nAnd again\n"))
    runpy.run_path(str(ROOT / "python" / "examples" / "chat.py"))["main"](folder)
    assert capsys.readouterr().out.count("tokens a second") == 2
