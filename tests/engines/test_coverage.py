"""Every MoE model of the installed engine has a row in the host, or a line in the docs' table."""

import ast
import os
import re
from collections import defaultdict
from pathlib import Path

import engine_sources
from transformers.models.auto import modeling_auto

from moe_router import Router, RouterError
from moe_router._engines import formulas

ENGINE = os.environ["ENGINE"]  # from scripts/test-engines; SGLang's environment holds vLLM too
MOST_FILES_LEFT = {"vllm": 10, "sglang": 7}
# A draft model is served with its target's config, and a backend with any.
NO_MODEL = re.compile(r"MTP|NextN|Eagle|DSpark|DFlash|DFly|^Transformers|_dspark")
# These share code with an MoE model, and have no experts or take any model as their text_config.
WITHOUT_OWN_EXPERTS = (
    *("Alpamayo2Edge", "Clef", "Cohere2Vision", "ColQwen", "Cosmos3", "EmbeddingGemma"),
    *("Ernie4_5_For", "Gemma4Assistant", "Gemma4UnifiedAssistant", "HunYuanDense", "InternS1For"),
    *("InternVL", "MiniCPMOcr", "MiniCPMV", "NemotronH_", "OmniEVIE", "PaddleOCR"),
    *("PanguEmbedded", "Pixtral", "Qwen3_5For"),
)
# These call a top-k on behalf of a function that we know.
NO_ROUTERS = {"gemma4_routing_function_torch", "gemma4_routing_function_topk_softmax"}


def has_row(config):
    """A family, or a refusal with its reason."""
    try:
        Router(model=config | {"num_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2})
    except RouterError as error:
        return not re.search("unknown family|no family that we know", str(error))
    return True


def types_in_transformers():
    types = defaultdict(set)
    for name, table in vars(modeling_auto).items():
        if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name):
            for model_type, classes in table.items():
                for architecture in [classes] if isinstance(classes, str) else classes:
                    types[architecture].add(model_type)
    return types


def wanted(names):
    return sorted(n for n in names if not (NO_MODEL.search(n) or n.startswith(WITHOUT_OWN_EXPERTS)))


def test_an_unknown_model_has_no_row():
    assert not has_row({"model_type": "abacus"})
    assert not has_row({"architectures": ["AbacusForCausalLM"]})


def test_every_moe_model_type_has_a_row():
    types = wanted(engine_sources.moe_config_types(ENGINE))
    assert len(types) > 5
    assert [name for name in types if not has_row({"model_type": name})] == []


def test_every_moe_architecture_has_a_row():
    architectures, types = wanted(engine_sources.moe_architectures(ENGINE)), types_in_transformers()
    assert {"MixtralForCausalLM", "DeepseekV4ForCausalLM"} < set(architectures)
    missing = [
        name
        for name in architectures
        if not has_row({"architectures": [name]})
        and not any(has_row({"model_type": each}) for each in types[name])
    ]
    assert missing == []


def taken_blocks():
    if ENGINE == "sglang":
        return set()
    from moe_router._engines import vllm_functions  # which imports vLLM

    return {*vllm_functions.PLAIN_BLOCKS, *vllm_functions.GROUPED_BLOCKS}


def routes_by_itself(tree):
    """Whether a model file passes a function that we don't know, or builds no usual router."""
    names = {getattr(node, "name", None) for node in ast.walk(tree)}
    known_callers = {name.partition(".")[0] for name in formulas._KNOWN} | NO_ROUTERS
    if set(engine_sources.top_k_callers(tree)) - known_callers - taken_blocks():
        return True
    if names & taken_blocks():
        return False
    layers = engine_sources.calls(
        tree, {"TopK"} if ENGINE == "sglang" else engine_sources.EXPERT_LAYERS
    )
    keywords = {keyword.arg for call in layers for keyword in call.keywords}
    if not layers or "router" in keywords:
        return True
    if not any(getattr(node, "arg", "") == "custom_routing_function" for node in ast.walk(tree)):
        return False
    known = (re.sub(r"\.<locals>", "", name).split(".") for name in formulas._KNOWN)
    return not any(names.issuperset(parts) for parts in known)


def files_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/engines.md").read_text()
    table = page.partition("## Models that stay with the engine")[2].partition("\n## ")[0]
    column = 2 if ENGINE == "vllm" else 3
    cells = [line.split("|")[column] for line in table.splitlines() if line.startswith("|")]
    return {name.replace("/", ".") for cell in cells for name in re.findall(r"`(\S+)\.py`", cell)}


def test_the_docs_name_the_few_model_files_that_stay_with_the_engine():
    modules, listed = engine_sources.moe_modules(ENGINE), files_in_the_docs()
    left = {
        name.rpartition("models.")[2] for name, tree in modules.items() if routes_by_itself(tree)
    }
    assert len(modules) > 40 and left and left <= listed
    assert len(listed) <= MOST_FILES_LEFT[ENGINE]
