"""Making routers: configs, errors, pickles, and what an import loads."""

import copy
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import moe_router
from moe_router import InvalidArgumentError, Router, UnavailableError, UnsupportedError
from support import DEEPSEEK, SMALL, assert_same, randn, run, run_python

MIXTRAL = {
    "model_type": "mixtral",
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "time_step_limit": [0.0, float("inf")],
}


def test_a_path_a_dict_and_keywords_give_one_router():
    from_file = Router(DEEPSEEK)
    assert from_file.routing["num_experts"] == 256
    assert from_file.device == "cpu"
    assert Router(str(DEEPSEEK)).config == from_file.config
    assert Router({"routing": from_file.routing}).routing == from_file.routing
    assert Router(**from_file.config).config == from_file.config


def test_keywords_override_only_what_they_name():
    router = Router(DEEPSEEK, routing={"top_k": np.int64(4)}, device=torch.device("cpu"), uses=None)
    assert router.routing == {**Router(DEEPSEEK).routing, "top_k": 4}


def test_a_model_is_a_folder_a_file_or_a_dict(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL))
    sources = [tmp_path, tmp_path / "config.json", MIXTRAL, {"model": MIXTRAL, "layer": 1}]
    for router in [*map(Router, sources), Router(model=tmp_path)]:
        assert (router.routing["num_experts"], router.routing["top_k"]) == (8, 2)
        assert router.info["model"] is not None


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"routing": {**SMALL, "top_k": 9}}, InvalidArgumentError, "top_k"),
        ({"routing": SMALL, "threds": 1}, InvalidArgumentError, "threds.*threads"),
        ({"routing": {**SMALL, "top_k": object()}}, InvalidArgumentError, "object"),
        ({"routing": {**SMALL, "logit_softcap": float("nan")}}, ValueError, "logit_softcap"),
        ({}, InvalidArgumentError, "no routing settings"),
        ({"routing": SMALL, "backend": "nowhere"}, UnavailableError, "nowhere"),
        ({"routing": SMALL, "device": "cuda:63"}, UnavailableError, "cuda"),
        ({"config": 7}, TypeError, "int"),
        ({"config": "absent.yaml"}, InvalidArgumentError, "absent.yaml"),
    ],
)
def test_a_wrong_config_fails_at_creation_with_its_cause(settings, error, words):
    with pytest.raises(error, match=words):
        Router(**settings)


def test_a_tensor_outside_uses_is_refused():
    router = Router(routing=SMALL, uses=[])
    with pytest.raises((InvalidArgumentError, UnsupportedError), match="padding_mask"):
        router.route(randn(2, 8), padding_mask=torch.zeros(2, dtype=torch.bool))


def test_uses_names_the_gates_output_logits_out():
    assert Router(routing=SMALL, uses=["hidden_states", "logits_out"]).info["uses"] == [
        "hidden_states",
        "logits_out",
    ]
    with pytest.raises(InvalidArgumentError, match="write logits_out"):
        Router(routing=SMALL, uses=["logits"])


def test_a_router_pickles_as_its_config_and_needs_no_file(tmp_path):
    router = Router(shutil.copy(DEEPSEEK, tmp_path), threads=1)
    pickled = pickle.dumps(router)
    (tmp_path / DEEPSEEK.name).unlink()
    logits, bias = randn(5, 256), randn(256)
    for twin in (pickle.loads(pickled), copy.deepcopy(router)):
        assert twin.config == router.config
        assert_same(
            twin.route(logits, correction_bias=bias), router.route(logits, correction_bias=bias)
        )


def test_importing_loads_no_plugin_and_routing_needs_no_torch():
    run_python(
        f"""
        import sys
        import moe_router
        assert "torch" not in sys.modules
        assert "cpu_generic" in [backend["name"] for backend in moe_router.backends()]
        assert "libmoe_router_" not in open("/proc/self/maps").read()

        sys.modules["torch"] = None
        import numpy
        _, ids = moe_router.Router(routing={SMALL}).route(numpy.arange(8, dtype="f")[None])
        assert ids.tolist() == [[7, 6]]
        maps = open("/proc/self/maps").read()
        assert "libmoe_router_cpu" in maps
        assert "libmoe_router_cuda" not in maps and "libmoe_router_xpu" not in maps
        """
    )


def install_entry_point(site, target):
    (site / "vendor-1.dist-info").mkdir()
    (site / "vendor-1.dist-info/METADATA").write_text("Name: vendor\nVersion: 1\n")
    (site / "vendor-1.dist-info/entry_points.txt").write_text(
        f"[moe_router.backends]\nvendor = {target}\n"
    )


@pytest.mark.parametrize("target", ["", ":FOLDER", ":folder"])
def test_an_entry_point_adds_a_plugin_folder(tmp_path, monkeypatch, target):
    package = tmp_path / f"vendor_{tmp_path.name}"
    package.mkdir()
    (package / "__init__.py").write_text("FOLDER = __path__[0]\ndef folder(): return FOLDER\n")
    shutil.copy(Router(routing=SMALL, backend="cpu_generic").info["backend"]["path"], package)
    install_entry_point(tmp_path, package.name + target)
    monkeypatch.syspath_prepend(tmp_path)

    router = Router(routing=SMALL, backend="cpu_generic")
    assert Path(router.info["backend"]["path"]).parent == package
    assert router.config["plugin_dirs"] == []
    import_path = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert str(package) in run(sys.executable, "-m", "moe_router", "backends", env=import_path)


def test_a_broken_entry_point_is_named(tmp_path, monkeypatch):
    install_entry_point(tmp_path, "no_such_module")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match="vendor = no_such_module"):
        moe_router.backends()


def test_the_command_is_installed_with_the_package():
    assert moe_router.__version__ in run(Path(sys.executable).with_name("moe-router"), "--version")
