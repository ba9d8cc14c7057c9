"""scripts/gpu-check, with stubs for every program that needs a GPU or a compiler."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
REAL = "bash cat cp dirname grep mkdir nproc paste rm sed sleep tail tee timeout"
STUBS = {
    "nvcc": "",
    "ninja": "",
    "make": "",
    "cmake": 'mkdir -p build/gpu-check/tests; cp "$STUBS/gpu_check" build/gpu-check/tests',
    "gpu_check": '[[ $2 == check ]] || echo "every speed target was met"',
    "python3": "",
    "compute-sanitizer": "",
}


@pytest.fixture
def check(tmp_path):
    """Runs the script with some stubs changed, or absent (None). Gives its code and last line."""

    def run(changes=None, wheels=(), limit="60"):
        shutil.copytree(SCRIPTS, tmp_path / "scripts")
        stubs = tmp_path / "stubs"
        stubs.mkdir()
        for name in REAL.split():
            (stubs / name).symlink_to(shutil.which(name))
        for name, body in (STUBS | (changes or {})).items():
            if body is not None:
                (stubs / name).write_text(
                    f'#!{stubs}/bash\necho {name} "$@" >>"$STUBS/calls"\n{body}\n'
                )
                (stubs / name).chmod(0o755)
        (tmp_path / "dist").mkdir()
        for name in wheels:
            (tmp_path / "dist" / f"{name}-1.0-py3-none-any.whl").touch()
        done = subprocess.run(
            [stubs / "bash", "scripts/gpu-check"],
            cwd=tmp_path,
            env={
                **dict.fromkeys(("PATH", "STUBS", "CUDA_HOME", "HOME"), str(stubs)),
                "SANITIZER_SECONDS": limit,
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=50,
        )
        return done.returncode, done.stdout.splitlines()[-1]

    run.calls = lambda: (tmp_path / "stubs" / "calls").read_text()
    return run


def python_that(status, pattern):
    return {"python3": f'[[ "$*" != *"{pattern}"* ]] || exit {status}'}


def test_a_whole_run_takes_every_step_and_skips_nothing(check):
    assert check({"make": None}) == (0, "==> the answers are right; every speed target was met")
    for call in ("-G Ninja", "time_rivals.py", "-m pytest", "memcheck", "racecheck", "synccheck"):
        assert call in check.calls()


def test_the_python_tests_that_it_names_exist(check):
    check()
    call = next(line for line in check.calls().splitlines() if "-m pytest" in line)
    names = [Path(word).name for word in call.split() if word.endswith(".py")]
    assert names
    for name in names:
        assert "def test_a_gpu" in Path(__file__).with_name(name).read_text()


def test_make_serves_where_there_is_no_ninja(check):
    assert check({"ninja": None})[0] == 0
    assert "Ninja" not in check.calls()


def test_without_a_network_the_python_tests_take_their_wheels_from_dist(check):
    offline = 'case "$*" in *--no-index*) ;; *"-m pip"* | "-c import pytest") exit 1 ;; esac'
    code, line = check({"python3": offline}, wheels=["moe_router", "pytest"])
    assert (code, "SKIPPED" in line) == (0, False)
    assert check.calls().count("--no-index") == 2
    assert "-m pytest" in check.calls()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (python_that(1, "-m pip"), "the Python tests"),
        (python_that(1, "import ml_dtypes"), "the Python tests"),
        (python_that(3, "import torch"), "the rivals' kernels and the Python tests"),
        ({"python3": None}, "the rivals' kernels and the Python tests"),
        ({"python3": '[[ $1 != *rivals.py ]] || echo "SKIPPED vllm: why"'}, "vllm"),
        ({"compute-sanitizer": None}, "compute-sanitizer"),
        (
            {"compute-sanitizer": "echo Device not supported; exit 1"},
            "memcheck; racecheck; synccheck",
        ),
    ],
)
def test_the_last_line_names_each_skip(check, changes, named):
    code, line = check(changes)
    assert (code, line.partition(". SKIPPED: ")[2]) == (0, named)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"ninja": None, "make": None}, "neither ninja nor make"),
        ({"gpu_check": "exit 1"}, "the comparison with the reference"),
        ({"gpu_check": "[[ $2 == check ]]"}, "the timing"),
        (python_that(1, "import torch"), "torch's use of the GPU"),
        (python_that(1, "-m pip"), "the Python tests"),
        (python_that(1, "-m pytest"), "the Python tests"),
        ({"compute-sanitizer": "[[ $2 != racecheck ]]"}, "racecheck"),
    ],
)
def test_a_failure_is_named_and_exits_with_1(check, changes, named):
    code, line = check(changes, wheels=["moe_router"])
    assert code == 1
    assert line.startswith("error: ")
    assert named in line.partition("SKIPPED")[0]


def test_a_missed_target_exits_with_3(check):
    code, line = check({"gpu_check": "[[ $2 == check ]] || { echo MISSED; exit 3; }"})
    assert (code, "MISSED" in line) == (3, True)


def test_a_sanitizer_that_hangs_is_stopped_and_the_others_run(check):
    hangs = "[[ $2 != memcheck ]] || { sleep 100 & wait; }"
    code, line = check({"compute-sanitizer": hangs}, limit="1")
    assert (code, "memcheck" in line) == (1, True)
    assert "synccheck" in check.calls()
