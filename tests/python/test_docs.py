"""The examples and links in README.md and docs/, as a reader would try them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import moe_router
from support import ROOT, run, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NEEDS_A_GPU_OR_ENGINE = re.compile(r"""(import|from) (vllm|sglang|trl)\b|["' =](cuda|xpu)\b""")

# The hub's models and tokenizers, as small ones that need no download.
OFFLINE_HUB = """
import tokenizers, torch, transformers

def model(name, dtype=None, device_map=None, **options):
    config = transformers.GraniteMoeConfig(
        vocab_size=256, hidden_size=32, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=2, pad_token_id=0, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval()

def tokenizer(name, **options):
    letters = tokenizers.models.BPE({chr(code): code for code in range(256)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(letters), pad_token=chr(0), eos_token=chr(1),
        model_input_names=["input_ids", "attention_mask"], **options)

torch.manual_seed(0)
transformers.AutoModelForCausalLM.from_pretrained = model
transformers.AutoTokenizer.from_pretrained = tokenizer
"""


def blocks(page, *languages):
    found = FENCE.findall(page.read_text())
    return [(language, code) for language, code in found if language in languages]


def for_pages_with(examples):
    """Parametrizes a test over the pages for which `examples` finds any."""
    cases = [pytest.param(found, id=page.name) for page in PAGES if (found := examples(page))]
    assert cases
    return pytest.mark.parametrize("examples", cases)


def python_of(page):
    codes = [code for _, code in blocks(page, "python")]
    return [code for code in codes if not NEEDS_A_GPU_OR_ENGINE.search(re.sub("#.*", "", code))]


def programs_of(page):
    return [block for block in blocks(page, "c", "cpp") if "int main(" in block[1]]


def commands_of(page):
    text = "".join(code for _, code in blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"^(?:build/bin/)?(moe-router .*?)(?: +#.*)?$", text, re.MULTILINE)
    # Neither a synopsis with [OPTIONS], nor a line that needs the C++ tests' build.
    lines = [line for line in lines if "[" not in line and " build/" not in line]
    return [line for line in lines if not NEEDS_A_GPU_OR_ENGINE.search(line)]


@pytest.fixture
def files(tmp_path):
    """A folder with the files that the pages' commands name."""
    config = {"model_type": "mixtral", "hidden_size": 8, "num_hidden_layers": 4}
    gate = {"model.layers.3.block_sparse_moe.gate.weight": np.eye(8, dtype="f4")}
    snapshot = ".cache/huggingface/hub/models--org--name/snapshots/0"
    for folder in ("path/to/model", "path/to/a/hugging-face-model", snapshot):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").write_text(json.dumps(config))
        save_file(gate, tmp_path / folder / "model.safetensors")
    save_file({"hidden_states": np.ones((2, 8), "f4")}, tmp_path / "hidden.safetensors")
    routes = {"layers.0.gate": np.arange(16).reshape(1, 8, 2)}
    for name in ("path/to/batch-0", "routes"):
        metadata = {"format": "moe_router.routes", "version": "2"}
        save_file(routes, tmp_path / f"{name}.safetensors", metadata)
    return tmp_path


@for_pages_with(python_of)
def test_a_pages_python_runs_from_top_to_bottom(examples, tmp_path):
    source = "\n".join(examples)
    prelude = f"exec({OFFLINE_HUB!r}, {{}})\n" if "from_pretrained" in source else ""
    run_python(prelude + source, cwd=tmp_path, env={**os.environ, "HF_HUB_OFFLINE": "1"})


@for_pages_with(programs_of)
def test_a_pages_programs_build_and_run(examples, tmp_path):
    library = next(Path(moe_router._native.__file__).parent.glob("lib/libmoe_router.so*"))
    flags = ["-Wall", "-Werror", "-I", ROOT / "host/include", "-I", ROOT / "plugin_api/include"]
    for language, code in examples:
        source = tmp_path / f"example.{language}"
        source.write_text(code)
        compiler = ["cc"] if language == "c" else ["c++", "-std=c++20"]
        run(*compiler, *flags, source, library, f"-Wl,-rpath,{library.parent}", cwd=tmp_path)
        run(tmp_path / "a.out", cwd=tmp_path)


@for_pages_with(commands_of)
def test_a_pages_commands_succeed(examples, files):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": files, "env": {**os.environ, "PATH": path, "HOME": str(files)}}
    for line in examples:
        done = subprocess.run(["sh", "-c", line], capture_output=True, check=False, **options)
        assert done.returncode == 0, (line, done.stderr)


@for_pages_with(lambda page: blocks(page, "yaml"))
def test_a_pages_yaml_loads(examples, files):
    for _, text in examples:
        (files / "router.yaml").write_text(text)
        assert isinstance(moe_router.backends(files / "router.yaml"), list)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
