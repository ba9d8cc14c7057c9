"""Runs clang-tidy on each C, C++ and CUDA source that is new or has changed.

usage: tidy.py BUILD CACHE [SOURCE ...]

A pass is remembered under a hash of the command, the rules, and each file that the source reads.
A tracked source that has no command is a failure.
"""

import functools
import hashlib
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Kernels are compiled once per instruction set. The others between them read every branch.
SKIPPED_ISA = "-DMOER_ISA=sse4"
# Sources that only other builds compile, each with one whose flags it can take.
BORROWERS = {
    "tests/fuzz/fuzzer.cpp": "tests/fuzz/targets.cpp",
    "tests/cpu/neon/check.cpp": "tests/cpu/select/select_test.cpp",
}
# Plugins that tests compile as they run, each with the macro that they define for it.
C_PLUGINS = {
    "plugin_api/template/backend.c": "BACKEND_NAME",
    "tests/python/older_plugin.c": "INNER",
    "tests/python/vendor_plugin.c": "INNER",
}
# Custom commands compile these and the .cu files, so CMake's database lacks them.
SYCL_SOURCES = ("plugins/xpu/plugin.cpp", "tests/xpu/caller.cpp")
GPU_FLAGS = ("-std=c++20", f"-I{ROOT}/plugin_api/include", f"-I{ROOT}/kernels")
# .ci/run builds these backends, and the gate's benchmark, on x86-64 alone.
X86_NAMES = {"cpu_amx", "cuda", "xpu", "gate.cpp"}

# As in a compile database. "tidy", if there, is the command to check it with.
Entry = dict[str, str]


def command_of(entry: Entry) -> list[str]:
    words = shlex.split(entry["command"])
    if "-o" in words:
        del words[words.index("-o") : words.index("-o") + 2]
    return words


@functools.cache
def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def tidy_of(entry: Entry) -> list[str]:
    return shlex.split(entry.get("tidy", "clang-tidy"))


@functools.cache
def version_of(tidy: str) -> bytes:
    return subprocess.check_output([tidy, "--version"]).partition(b"Host CPU")[0]


def key_of(entry: Entry) -> str:
    command = command_of(entry)
    rule = subprocess.check_output([*command, "-M"], cwd=entry["directory"], text=True)
    tidy, *options = tidy_of(entry)
    key = hashlib.sha256(version_of(tidy) + digest(ROOT / ".clang-tidy"))
    key.update(shlex.join(command + options).replace(str(ROOT), "").encode())
    for name in shlex.split(rule.replace("\\\n", " "))[1:]:
        key.update(digest(Path(entry["directory"], name)))
    return key.hexdigest()


def passes(entry: Entry, cache: Path) -> bool:
    stamp = cache / key_of(entry)
    if stamp.exists():
        return True
    with tempfile.TemporaryDirectory() as folder:
        database = [
            {"directory": entry["directory"], "file": entry["file"], "arguments": command_of(entry)}
        ]
        Path(folder, "compile_commands.json").write_text(json.dumps(database))
        command = [*tidy_of(entry), "--quiet", "-p", folder, entry["file"]]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        stamp.touch()
    else:
        print(f"{entry['file']}:\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def entries_of(build: Path) -> list[Entry]:
    """One entry for each of the project's sources and each instruction set that is checked."""
    found: dict[tuple[str, ...], Entry] = {}
    for database in [
        build / "compile_commands.json",
        *build.glob("binding/*/compile_commands.json"),
    ]:
        for entry in json.loads(database.read_text()):
            source, words = Path(entry["file"]), entry["command"].split()
            ours = source.is_relative_to(ROOT) and not source.is_relative_to(ROOT / ".venv")
            if ours and SKIPPED_ISA not in words:
                isa = [word for word in words if word.startswith("-DMOER_ISA=")]
                found.setdefault((entry["file"], *isa), entry)
    return list(found.values())


def entry_for(source: str, words: list[str], directory: str | Path = ROOT) -> Entry:
    file = str(ROOT / source)
    return {"directory": str(directory), "file": file, "command": shlex.join([*words, file])}


def borrowed_entries(known: list[Entry]) -> Iterator[Entry]:
    by_file = {entry["file"]: entry for entry in known}
    for source, lender in BORROWERS.items():
        if entry := by_file.get(str(ROOT / lender)):
            words = [word for word in command_of(entry) if word not in ("-c", entry["file"])]
            yield entry_for(source, words, entry["directory"])


def c_plugin_entries() -> Iterator[Entry]:
    for source, macro in C_PLUGINS.items():
        yield entry_for(source, ["cc", f"-I{ROOT}/plugin_api/include", f'-D{macro}="any"'])


def found_path(build: Path, name: str) -> str | None:
    """A path that CMake looked for, if it found one."""
    match = re.search(rf"^{name}:\w+=(/.*)$", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    return match[1] if match else None


def sycl_entries(build: Path) -> Iterator[Entry]:
    """Read as host code, kernels included, by the clang-tidy that comes with DPC++."""
    if not (icpx := found_path(build, "MOER_ICPX")):
        return
    about = subprocess.check_output([icpx, "--version"], text=True)
    tools = Path(about.partition("InstalledDir: ")[2].splitlines()[0])
    words = [str(tools / "clang++"), "--gcc-toolchain=/usr", "--sysroot=/", *GPU_FLAGS]
    words += ["--target=x86_64-linux-gnu", "-isystem", str(tools.parents[1] / "include")]
    # This release has more checks, and the shared headers answer to the usual one.
    tidy = shlex.join([str(tools / "clang-tidy"), "--header-filter=/(plugins|tests)/xpu/"])
    for source in SYCL_SOURCES:
        yield {**entry_for(source, words), "tidy": tidy}


def cuda_entries(build: Path, sources: list[str]) -> Iterator[Entry]:
    """Read as C++, since clang's CUDA mode lags nvcc's headers. __CUDA_ARCH__ is undefined."""
    if not (headers := found_path(build, "MOER_CUBLASLT_INCLUDE_DIR")):
        return
    words = ["c++", "-xc++", *GPU_FLAGS, "-isystem", headers]
    words += ["-include", str(ROOT / ".ci/cuda_builtins.hpp")]
    yield from (entry_for(source, words) for source in sources if source.endswith(".cu"))


def tracked_sources() -> list[str]:
    patterns = ["*.c", "*.cc", "*.cpp", "*.cxx", "*.cu"]
    return subprocess.check_output(["git", "ls-files", *patterns], cwd=ROOT, text=True).splitlines()


def has_command(source: str, entries: list[Entry]) -> bool:
    """Says so where it has none."""
    if any(entry["file"] == str(ROOT / source) for entry in entries):
        return True
    if platform.machine() != "x86_64" and X86_NAMES.intersection(Path(source).parts):
        print(f"SKIPPED clang-tidy on {source}: it is built on x86-64 alone")
        return True
    print(f"{source}: no compile command; build it, or give it one in .ci/tidy.py")
    return False


def main(build: Path, cache: Path, named: list[str]) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    sources = named or tracked_sources()
    entries = entries_of(build)
    entries = [
        *sycl_entries(build),
        *cuda_entries(build, sources),
        *borrowed_entries(entries),
        *c_plugin_entries(),
        *entries,
    ]
    if named:
        entries = [entry for entry in entries if os.path.relpath(entry["file"], ROOT) in named]
    lacking = sum(not has_command(source, entries) for source in sources)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda entry: passes(entry, cache), entries))
    print(f"clang-tidy: {results.count(False)} of {len(results)} sources have findings")
    if lacking:
        print(f"clang-tidy: {lacking} more have no command")
    return 0 if results and all(results) and not lacking else 1


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
