"""Installing the package outside the checkout. These tests need PyPI."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest

from support import ROOT, SMALL, run

pytestmark = pytest.mark.slow

RUNTIMES = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so\.\d+")


def build_settings():
    # The GPU plugins take minutes to compile, and have tests of their own.
    settings = ["build-dir=build", "cmake.define.MOER_CUDA=OFF", "cmake.define.MOER_XPU=OFF"]
    # The flags of build/, so that ccache has the objects already.
    cache = ROOT / "build" / "CMakeCache.txt"
    if cache.exists() and "MOER_WERROR:BOOL=ON" in cache.read_text():
        settings.append("cmake.define.MOER_WERROR=ON")
    return settings


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's files, so that uncommitted changes are tested."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={ROOT}"]
    run("git", "init", "--quiet", folder)
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "-qm", "Test")
    run("git", "-C", folder, "checkout", "--quiet", ".")
    return folder


# One token, two experts of which the second doubles the first, and weights of 1/4 and 3/4.
LAYER = """
import numpy as np
from moe_router import Projection, Router

rule = dict(num_experts=2, top_k=2, scoring_func="softmax", renormalize=True)
router, hidden = Router(routing=rule), np.array([[1, 2]], "f")
gate = np.array([[0, 0], [np.log(3), 0]], "f")
weights, ids = router.route(hidden_states=hidden, gate_weight=gate)
same, scaled = (Projection(np.stack([np.eye(2), n * np.eye(2)]).astype("f")) for n in (1, 2))
output = router.experts(hidden, weights, ids, gate_proj=same, up_proj=same, down_proj=scaled)
np.testing.assert_allclose(output, 1.75 * hidden**2 / (1 + np.exp(-hidden)), rtol=1e-5)
"""


class Environment:
    """A fresh virtual environment, with pip alone."""

    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", folder / "venv")
        self.bin = folder / "venv" / "bin"
        own = ("PYTHONPATH", "LD_LIBRARY_PATH", "MOE_ROUTER_PLUGIN_PATH")
        self.variables = {key: value for key, value in os.environ.items() if key not in own}
        if shutil.which("ccache"):
            # With paths made relative to the source, builds in different folders share objects.
            launcher = folder / "launcher"
            launcher.write_text('#!/bin/sh\nCCACHE_BASEDIR=$(dirname "$PWD") exec ccache "$@"\n')
            launcher.chmod(0o755)
            self.variables["CMAKE_CXX_COMPILER_LAUNCHER"] = str(launcher)
            # ccache goes by the compiler's name, and scikit-build-core would take Python's.
            self.variables.setdefault("CXX", "c++")

    def run(self, program, *arguments):
        return run(self.bin / program, *arguments, cwd=self.folder, env=self.variables)

    def pip(self, command, *arguments):
        settings = [f"--config-settings={setting}" for setting in build_settings()]
        return self.run("python", "-m", "pip", command, *settings, *arguments)

    def check_that_it_runs_a_layer(self):
        self.run(
            "python",
            "-c",
            "import importlib.util, sys, numpy, moe_router\n"
            "assert importlib.util.find_spec('torch') is None\n"
            "assert moe_router.Router('deepseek-v3').info['routing']['num_experts'] == 256\n"
            f"router = moe_router.Router(routing={SMALL})\n"
            "maps = [line for line in open('/proc/self/maps') if 'yaml-cpp' in line]\n"
            "assert all(sys.prefix in line for line in maps), maps\n"
            "assert router.info['backend']['path'].startswith(sys.prefix)\n"
            "assert router.route(numpy.arange(16, dtype='f').reshape(2, 8))[1][1, 0] == 7\n",
        )
        self.run("python", "-c", LAYER)
        self.run("moe-router", "route", "deepseek-v3", "--random", "4", "--output", "routes")
        assert (self.folder / "routes").stat().st_size > 0


class Built(NamedTuple):
    raw: Path
    repaired: Path
    environment: Environment


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    """A wheel as auditwheel leaves it, and an environment that has it installed."""
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.pip("wheel", "--no-deps", repository)
    shutil.rmtree(repository / "build")
    (raw,) = environment.folder.glob("*.whl")
    tools = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run("auditwheel", "repair", raw, cwd=environment.folder, env=tools)
    (repaired,) = environment.folder.glob("wheelhouse/*manylinux*.whl")
    environment.pip("install", repaired)
    return Built(raw, repaired, environment)


def test_a_wheel_carries_what_it_needs(built, tmp_path):
    with zipfile.ZipFile(built.raw) as archive:
        archive.extractall(tmp_path)
    package = tmp_path / "moe_router"
    assert (package / "py.typed").exists()
    libraries = list(package.rglob("*.so*"))
    for binary in [*libraries, package / "bin" / "moe-router"]:
        dynamic = run("readelf", "--dynamic", binary, env={**os.environ, "LC_ALL": "C"})
        for needed in re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic):
            assert RUNTIMES.fullmatch(needed) or needed in [lib.name for lib in libraries], binary
        for folders in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", dynamic):
            assert all(folder.startswith("$ORIGIN") for folder in folders.split(":")), binary
    (metadata,) = tmp_path.glob("*.dist-info/METADATA")
    assert (ROOT / "README.md").read_text() in metadata.read_text()


def test_from_python_3_12_the_wheel_and_its_module_are_abi3(built):
    with zipfile.ZipFile(built.raw) as archive:
        has_abi3_module = "moe_router/_native.abi3.so" in archive.namelist()
    assert has_abi3_module == ("-cp312-abi3-" in built.raw.name) == (sys.version_info >= (3, 12))


def test_a_wheel_that_auditwheel_repaired_runs_a_layer(built):
    with zipfile.ZipFile(built.repaired) as archive:
        assert not [name for name in archive.namelist() if ".libs/lib" in name]
    built.environment.check_that_it_runs_a_layer()


def test_a_c_program_builds_against_the_wheel_and_runs(built, tmp_path):
    def folder(kind):
        return built.environment.run("moe-router", "paths", kind).strip()

    variables = built.environment.variables
    found = {**variables, "PKG_CONFIG_PATH": folder("pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", "moe_router", env=found).split()
    run("cc", ROOT / "tests" / "abi" / "client.c", *flags, "-o", tmp_path / "by_pkg_config")
    client = ROOT / "tests" / "install" / "client"
    run("cmake", "-S", client, "-B", tmp_path, f"-Dmoe_router_DIR={folder('cmake')}")
    run("cmake", "--build", tmp_path)
    for program in ("by_pkg_config", "client"):
        assert run(tmp_path / program, "cpu_generic", env=variables) == "3 0.75 1 0.25\n"


def test_a_build_without_nvcc_says_so_on_the_terminal(tmp_path):
    """As pip runs CMake: its output is hidden."""
    options = "-DSKBUILD=2 -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON -DMOER_XPU=OFF"
    configure = shlex.join(["cmake", "-S", str(ROOT), "-B", str(tmp_path), *options.split()])
    terminal = run("script", "--quiet", "--command", f"{configure} >/dev/null 2>&1", "/dev/null")
    assert "Leaving out the cuda plugin: nvcc was not found" in terminal


def test_a_git_url_installs_and_runs_a_layer(repository, tmp_path):
    environment = Environment(tmp_path)
    environment.pip("install", f"git+{repository.as_uri()}")
    environment.check_that_it_runs_a_layer()


def test_missing_headers_stop_the_build_with_the_whole_apt_get_line(tmp_path):
    hidden = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    done = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path, "-DSKBUILD=2", *hidden],
        capture_output=True,
        text=True,
        check=False,
    )
    packages = (ROOT / "scripts" / "build-packages.txt").read_text().split()
    assert done.returncode != 0
    assert "yaml-cpp/yaml.h" in done.stderr
    assert f"apt-get install {' '.join(packages)}" in done.stderr
