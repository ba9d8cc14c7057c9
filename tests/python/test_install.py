"""Installing the package outside the checkout. These tests need PyPI."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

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

    def run(self, program, *arguments):
        return run(self.bin / program, *arguments, cwd=self.folder, env=self.variables)

    def pip(self, command, *arguments):
        settings = [f"--config-settings={setting}" for setting in build_settings()]
        return self.run("python", "-m", "pip", command, *settings, *arguments)

    def check_that_it_routes(self):
        self.run(
            "python",
            "-c",
            "import importlib.util, sys, numpy, moe_router\n"
            "assert importlib.util.find_spec('torch') is None\n"
            f"router = moe_router.Router(routing={SMALL})\n"
            "maps = [line for line in open('/proc/self/maps') if 'yaml-cpp' in line]\n"
            "assert all(sys.prefix in line for line in maps), maps\n"
            "assert router.info['backend']['path'].startswith(sys.prefix)\n"
            "assert router.route(numpy.arange(16, dtype='f').reshape(2, 8))[1][1, 0] == 7\n",
        )
        (self.folder / "router.yaml").write_text(f"routing: {SMALL}\n")
        self.run("moe-router", "route", "router.yaml", "--random", "4", "--output", "routes")
        assert (self.folder / "routes").stat().st_size > 0


def test_a_wheel_carries_what_it_needs_and_routes(repository, tmp_path):
    environment = Environment(tmp_path)
    environment.pip("wheel", "--no-deps", repository)
    shutil.rmtree(repository / "build")
    (wheel,) = tmp_path.glob("*.whl")

    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "unpacked")
    package = tmp_path / "unpacked" / "moe_router"
    assert (package / "py.typed").exists()
    libraries = list(package.rglob("*.so*"))
    for binary in [*libraries, package / "bin" / "moe-router"]:
        dynamic = run("readelf", "--dynamic", binary, env={**os.environ, "LC_ALL": "C"})
        for needed in re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic):
            assert RUNTIMES.fullmatch(needed) or needed in [lib.name for lib in libraries], binary
        for folders in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", dynamic):
            assert all(folder.startswith("$ORIGIN") for folder in folders.split(":")), binary

    environment.pip("install", wheel)
    environment.check_that_it_routes()


def test_a_git_url_installs_and_routes(repository, tmp_path):
    environment = Environment(tmp_path)
    environment.pip("install", f"git+{repository.as_uri()}")
    environment.check_that_it_routes()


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
