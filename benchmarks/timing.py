"""Times several runtimes in alternating blocks, so that changes in the machine's speed affect all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from peers import Arrays, Run

BLOCK_SECONDS = 0.15
#: This is long enough for another side's thread pool to stop spinning.
PAUSE_SECONDS = 0.05
#: Both are shares of the output's range. Two right kernels for a quantised model differ by whole steps.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 1e-4, 0.08

_Side = TypeVar("_Side")


def check_agreement(ours: Arrays, theirs: Arrays, tolerance: float = FLOAT_TOLERANCE) -> None:
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=tolerance * np.ptp(want))


def seconds_per_call(run: Run, inputs: Arrays, calls: int) -> float:
    run(inputs)  # This wakes its threads, and fills the caches.
    start = time.perf_counter()
    for _ in range(calls):
        run(inputs)
    return (time.perf_counter() - start) / calls


def in_turns(timers: Mapping[str, Callable[[int], float]], rounds: int) -> dict[str, list[float]]:
    """A timer takes a number of calls, and gives the seconds for each. Returns what each gave in each round."""
    calls = {name: max(3, round(BLOCK_SECONDS / timer(3))) for name, timer in timers.items()}
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(PAUSE_SECONDS)
            times[name].append(timer(calls[name]))
    return times


def measure_in_turns(
    sides: Mapping[str, _Side], measure: Callable[[_Side], float], rounds: int
) -> dict[str, list[float]]:
    """Measures each side once in each round, and gives each side's figures."""
    turns = [{name: measure(side) for name, side in sides.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in sides}


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def ratio_of(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Gives the median of the rounds' ratios, with the quartiles."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    low, ratio, high = statistics.quantiles(ratios, n=4) if len(ratios) > 1 else ratios * 3
    return f"{ratio:.2f} ({low:.2f} to {high:.2f})"
