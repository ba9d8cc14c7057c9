"""Finds an engine's MoE models by reading its sources. Most of them import only on a GPU."""

import ast
import functools
import gc
import importlib.util
import re
from collections import defaultdict
from pathlib import Path

MODEL_PACKAGES = {
    "vllm": ("vllm.model_executor.models", "vllm.models"),
    "sglang": ("sglang.srt.models",),
}
CONFIG_PACKAGES = {"vllm": "vllm.transformers_utils.configs", "sglang": "sglang.srt.configs"}
# A model that calls one of these has routed experts.
EXPERT_LAYERS = {"FusedMoE", "FusedMoEFactory", "get_moe_impl_class", "TopK", "fused_experts"}
KERNEL_FOLDERS = {"specialized_decode", "ops", "kernels"}
EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
# Not fused_topk_bias, which the adapter replaces for every caller.
TOP_K = re.compile(r"torch\.topk|(fused_|biased_)?grouped_topk|fused_topk|(ops\.)?topk_s\w+")


@functools.cache
def modules(package):
    """The syntax tree of each module in a package, by name."""
    engine, *folders = package.split(".")
    root = Path(importlib.util.find_spec(engine).origin).parent
    trees = {}
    for path in root.joinpath(*folders).rglob("*.py"):
        if not KERNEL_FOLDERS.intersection(path.relative_to(root).parts):
            name = ".".join((engine, *path.relative_to(root).with_suffix("").parts))
            trees[name] = ast.parse(path.read_text())
            gc.freeze()  # or each collection would visit every tree again
    return trees


def model_modules(engine):
    return {name: tree for each in MODEL_PACKAGES[engine] for name, tree in modules(each).items()}


def calls(tree, names):
    """The calls in a syntax tree of any function or class with one of these names."""
    found = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in found if getattr(call.func, "id", None) in names]


def top_k_callers(tree):
    """The classes and functions of a module that pick experts without a router."""
    for definition in tree.body:
        called = (node.func for node in ast.walk(definition) if isinstance(node, ast.Call))
        if any(TOP_K.fullmatch(ast.unparse(function)) for function in called):
            yield getattr(definition, "name", "")


def _statements(node):
    for field in ("body", "orelse"):
        for statement in getattr(node, field, ()):
            yield statement
            yield from _statements(statement)


def _imports(module, tree):
    for node in _statements(tree):
        if isinstance(node, ast.ImportFrom):
            parents = module.split(".")[: -node.level] if node.level else []
            source = ".".join(filter(None, (*parents, node.module)))
            for alias in node.names:
                yield alias.asname or alias.name, (source, alias.name)


def _names_used(definition):
    """Without those in annotations and isinstance, which build nothing."""
    pending = [definition]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            yield node.id
        elif not (isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"):
            for field, value in ast.iter_fields(node):
                if field not in ("annotation", "returns"):
                    children = value if isinstance(value, list) else [value]
                    pending += [child for child in children if isinstance(child, ast.AST)]


@functools.cache
def _users(engine):
    """For each (module, name), the definitions that use or import it."""
    users = defaultdict(set)
    for path, tree in model_modules(engine).items():
        module = path.removesuffix(".__init__")
        for name, source in _imports(path, tree):
            users[source].add((module, name))
        for node in tree.body:
            name = getattr(node, "name", None)
            if isinstance(node, ast.Assign):
                name = getattr(node.targets[0], "id", None)
            for used in _names_used(node) if name else ():
                users[module, used].add((module, name))
    return users


def _builders(engine):
    """Each (module, name) from which the building of routed experts can be reached."""
    users, reached = _users(engine), set()
    pending = [used for used in users if used[1] in EXPERT_LAYERS]
    while pending:
        if (definition := pending.pop()) not in reached:
            reached.add(definition)
            pending += users.get(definition, ())
    return reached


def moe_modules(engine):
    """The syntax tree of each module that itself builds routed experts."""
    named = {module for module, name in _users(engine) if name in EXPERT_LAYERS}
    trees = model_modules(engine)
    return {name: trees[name] for name in named & trees.keys() if calls(trees[name], EXPERT_LAYERS)}


def _entry_classes(engine):
    """The (module, class) that serves each architecture."""
    trees = model_modules(engine)
    if engine == "sglang":
        for module, tree in trees.items():
            for node in tree.body:
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "EntryClass":
                    yield from ((name, (module, name)) for name in _names_used(node.value))
        return
    for node in trees["vllm.model_executor.models.registry"].body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict):
            for key, value in zip(node.value.keys, node.value.values, strict=True):
                if isinstance(value, ast.Tuple) and len(value.elts) == 2:
                    module, name = ast.literal_eval(value)
                    folder = "" if module.startswith("vllm.") else "vllm.model_executor.models."
                    yield key.value, (folder + module, name)


def moe_architectures(engine):
    """The module of each architecture that can have routed experts."""
    builders = _builders(engine)
    return {name: where[0] for name, where in _entry_classes(engine) if where in builders}


def moe_config_types(engine):
    """The model types of the engine's own config classes that count experts."""
    types = set()
    for tree in (modules(CONFIG_PACKAGES[engine]) | model_modules(engine)).values():
        for config in (node for node in tree.body if isinstance(node, ast.ClassDef)):
            stated = [
                node.value.value
                for node in config.body
                if isinstance(node, ast.Assign | ast.AnnAssign)
                and ast.unparse(node).startswith(("model_type =", "model_type:"))
                and isinstance(node.value, ast.Constant)
            ]
            fields = (
                getattr(node, "arg", None) or getattr(node, "attr", None) or getattr(node, "id", "")
                for node in (ast.walk(config) if stated else ())
            )
            if any(EXPERT_COUNT.fullmatch(field) for field in fields):
                types.update(filter(None, stated))
    return types
