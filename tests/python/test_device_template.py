"""What a backend's author gets in the installed tree: the template for a device, and the guide."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from support import run, run_python

COMMAND = (sys.executable, "-m", "moe_router")


@pytest.fixture(scope="module")
def tree():
    return Path(run(*COMMAND, "paths", "include").strip()).parent


@pytest.fixture(scope="module")
def plugin(tree, tmp_path_factory):
    source = tmp_path_factory.mktemp("acme")
    shutil.copytree(tree / "share/moe_router/device_template", source, dirs_exist_ok=True)
    options = "-GNinja", f"-DCMAKE_PREFIX_PATH={tree}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    run("cmake", "-S", source, "-B", source / "build", *options)
    run("cmake", "--build", source / "build")
    return source / "build/libmoe_router_acme.so"


def test_a_copy_of_the_template_builds_and_conforms(plugin):
    assert run("nm", "-D", "--defined-only", "-j", plugin) == "moer_get_plugin\n"
    report = json.loads(run(*COMMAND, "conformance", "--backend", plugin, "--cases=10", "--json"))
    assert report["bit_identical"]


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no Python backends")
def test_the_template_routes_torch_tensors_on_its_device(plugin):
    run_python(
        """
        import sys
        import pytest, torch
        from moe_router import InvalidArgumentError, Router
        from support import assert_same, randn
        from vendor_device import to_device, to_host

        kind = 0x100AC
        torch.acme.moe_router_stream = lambda index: (kind, 0)
        router = Router("deepseek-v3", backend=sys.argv[1])
        logits, bias = randn(70, 256), randn(256)
        found = router.route(to_device(logits), correction_bias=to_device(bias))
        assert {str(each.device) for each in found} == {"acme:0"}
        assert_same(map(to_host, found), Router("deepseek-v3").route(logits, correction_bias=bias))

        kind += 1
        with pytest.raises(InvalidArgumentError, match="wanted acme's"):
            router.route(to_device(logits), correction_bias=to_device(bias))
        """,
        plugin,
        cwd=Path(__file__).parent,
    )


def test_each_page_that_the_guide_links_is_installed(tree):
    guide = tree / "share/doc/moe_router/backends.md"
    links = set(re.findall(r"\]\(([^)#:]+)[)#]", guide.read_text()))
    assert "routing.md" in links
    assert [link for link in links if not (guide.parent / link).exists()] == []
