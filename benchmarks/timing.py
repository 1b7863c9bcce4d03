"""Times several runtimes in alternating blocks, so that a machine's moods hit all alike."""

import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np

from peers import Arrays, Run

BLOCK_SECONDS = 0.25
#: Long enough for another side's thread pool to stop spinning.
PAUSE_SECONDS = 0.1
#: As a share of the output's range. Two right kernels for a quantised model differ by whole steps.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 1e-4, 0.08


def check_agreement(ours: Arrays, theirs: Arrays) -> None:
    for got, want in zip(ours, theirs, strict=True):
        tolerance = FLOAT_TOLERANCE if want.dtype.kind == "f" else QUANTIZED_TOLERANCE
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=tolerance * np.ptp(want))


def seconds_per_call(run: Run, inputs: Arrays, calls: int) -> float:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    for _ in range(calls):
        run(inputs)
    return (time.perf_counter() - start) / calls


def in_turns(runs: Mapping[str, Run], inputs: Arrays, rounds: int) -> dict[str, list[float]]:
    """For each, its seconds in each round."""
    calls = {name: max(3, round(BLOCK_SECONDS / seconds_per_call(run, inputs, 3))) for name, run in runs.items()}
    blocks = [[seconds_per_call(runs[name], inputs, calls[name]) for name in runs] for _ in range(rounds)]
    return dict(zip(runs, map(list, zip(*blocks, strict=True)), strict=True))


def ratio_of(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the rounds' ratios, with the quartiles."""
    low, ratio, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)], n=4)
    return f"{ratio:.2f} ({low:.2f} to {high:.2f})"
