"""Times Python calls beside each other. Taking turns cancels the drift of a shared machine."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

# Each contender's seconds per call, one figure per round.
Times = dict[str, list[float]]


def in_turns(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 21,
    clock: Callable[[], float] = time.perf_counter,
    seconds: float = 0.02,
) -> Times:
    """Warms each contender up, then gives it a turn of about `seconds` in every round.

    A turn is at least one call.
    """

    def turn(call: Callable[[], object], calls: int) -> float:
        start = clock()
        for _ in range(calls):
            call()
        return (clock() - start) / calls

    def calls_per_turn(call: Callable[[], object]) -> int:
        call()
        calls = 1
        while seconds > 0 and turn(call, calls) * calls < seconds / 2:
            calls *= 2
        return calls

    counts = {name: calls_per_turn(call) for name, call in contenders.items()}
    times: Times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            times[name].append(turn(call, counts[name]))
    return times


def ratio(times: Times, slow: str, fast: str) -> float:
    """How many times faster `fast` is: the median over the rounds."""
    return statistics.median(a / b for a, b in zip(times[slow], times[fast], strict=True))


def median_us(times: Times) -> dict[str, float]:
    return {name: 1e6 * statistics.median(each) for name, each in times.items()}


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
