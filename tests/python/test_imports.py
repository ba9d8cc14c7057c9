"""The package's modules import each other in one direction."""

import ast
import graphlib

from support import ROOT


def test_no_import_cycle_even_through_functions_or_type_checking():
    paths = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts): path
        for path in (ROOT / "python" / "moe_router").rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imported_by(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    yield name if name in paths or name == "moe_router._native" else node.module

    graph = {name: set(imported_by(path)) & set(paths) for name, path in paths.items()}
    assert "moe_router._gate" in graph["moe_router._router"]
    graphlib.TopologicalSorter(graph).prepare()
