"""Runs clang-tidy on each source in a build's compile database that is new or has changed.

usage: tidy.py BUILD CACHE

A pass is remembered under a hash of the command, the rules, and every file that the source includes.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Kernels are compiled once per instruction set. These two between them read every branch.
OTHER_ISAS = ("-DMOER_ISA=sse4", "-DMOER_ISA=avx512")


Entry = dict[str, str]


def command_of(entry: Entry) -> list[str]:
    words = shlex.split(entry["command"])
    del words[words.index("-o") : words.index("-o") + 2]
    return words


@functools.cache
def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def key_of(entry: Entry, version: bytes) -> str:
    command = command_of(entry)
    rule = subprocess.check_output([*command, "-M"], cwd=entry["directory"], text=True)
    key = hashlib.sha256(version + digest(ROOT / ".clang-tidy"))
    key.update(shlex.join(command).replace(str(ROOT), "").encode())
    for name in shlex.split(rule.replace("\\\n", " "))[1:]:
        key.update(digest(Path(entry["directory"], name)))
    return key.hexdigest()


def passes(entry: Entry, cache: Path, version: bytes) -> bool:
    stamp = cache / key_of(entry, version)
    if stamp.exists():
        return True
    with tempfile.TemporaryDirectory() as folder:
        database = [{**entry, "command": shlex.join(command_of(entry))}]
        Path(folder, "compile_commands.json").write_text(json.dumps(database))
        command = ["clang-tidy", "--quiet", "-p", folder, entry["file"]]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        stamp.touch()
    else:
        print(f"{entry['file']}:\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def entries_of(build: Path) -> list[Entry]:
    """One entry for each of the project's sources and each instruction set that is checked."""
    found: dict[tuple[str, bool], Entry] = {}
    for database in [
        build / "compile_commands.json",
        *build.glob("binding/*/compile_commands.json"),
    ]:
        for entry in json.loads(database.read_text()):
            source, words = Path(entry["file"]), entry["command"].split()
            ours = source.is_relative_to(ROOT) and not source.is_relative_to(ROOT / ".venv")
            if ours and not any(isa in words for isa in OTHER_ISAS):
                found.setdefault((entry["file"], "-DMOER_ISA=scalar" in words), entry)
    return list(found.values())


def main(build: Path, cache: Path) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output(["clang-tidy", "--version"]).partition(b"Host CPU")[0]
    entries = entries_of(build)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda entry: passes(entry, cache, version), entries))
    print(f"clang-tidy: {results.count(False)} of {len(results)} sources have findings")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
