"""Times inferd's compute beside other runtimes, and checks that they agree. Each has a process of its own."""

import os
import statistics
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from peers import INFERD, RUNTIMES, Arrays, Run, peers_for
from suite import Entry
from timing import in_turns, median_ratio, ratio_of, seconds_per_call

THREADS = (1, 2)

_Load = tuple[str, Path, int]


@cache
def _loaded(load: _Load) -> Run:
    runtime, path, threads = load
    return RUNTIMES[runtime](path, threads)


def _answer(load: _Load, inputs: Arrays) -> Arrays:
    return [*map(np.array, _loaded(load)(inputs))]


def _time(load: _Load, inputs: Arrays, calls: int) -> float:
    return seconds_per_call(_loaded(load), inputs, calls)


class _Apart:
    """A runtime in another process, which it shares with no other's threads and libraries."""

    def __init__(self, process: ProcessPoolExecutor, load: _Load, inputs: Arrays) -> None:
        self._process = process
        self._load = load
        self._inputs = inputs
        self.answer = process.submit(_answer, load, inputs).result()

    def seconds(self, calls: int) -> float:
        return self._process.submit(_time, self._load, self._inputs, calls).result()


def _measure(entry: Entry, threads: int, rounds: int) -> dict[str, list[float]] | None:
    """Gives each runtime's times, or None if the model is too small to count."""
    files = entry.files()
    with ExitStack() as stack:

        def start(runtime: str, path: Path) -> _Apart:
            process = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            return _Apart(process, (runtime, path, threads), entry.inputs)

        peers = {}
        for name, path in ((peer, file) for file in files for peer in peers_for(file, entry.is_float)):
            try:
                peers[name] = start(name, path)
            except RuntimeError as error:
                print(f"{name} cannot run {entry.name}: {error!s:.100}", file=sys.stderr)
        if not peers:
            return None
        if threads == 1 and max(min(peer.seconds(5) for _ in range(3)) for peer in peers.values()) < entry.min_seconds:
            return None
        ours = start(INFERD, files[0])
        for peer in peers.values():
            entry.check(ours.answer, peer.answer)
        return in_turns({name: runtime.seconds for name, runtime in (peers | {INFERD: ours}).items()}, rounds)


def compare_runtimes(entries: Iterable[Entry], rounds: int) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The daemon sets this too.
    print("| Model | Threads | Peers, ms | inferd, ms | Over the fastest peer (quartiles) |\n|---|--:|---|--:|---|")
    ratios: dict[int, dict[str, float]] = {threads: {} for threads in THREADS}
    for entry in entries:
        for threads in THREADS:
            if (times := _measure(entry, threads, rounds)) is None:
                break
            ours = times.pop(INFERD)
            medians = {name: statistics.median(each) for name, each in times.items()}
            best = times[min(medians, key=medians.__getitem__)]
            ratios[threads][entry.name] = median_ratio(ours, best)
            peers = ", ".join(f"{name} {seconds * 1e3:.3g}" for name, seconds in medians.items())
            own = f"{statistics.median(ours) * 1e3:.3g}"
            print(f"| {entry.name} | {threads} | {peers} | {own} | {ratio_of(ours, best)} |", flush=True)
    for threads, by_model in ratios.items():
        worst = max(by_model, key=by_model.__getitem__)
        mean = statistics.geometric_mean(by_model.values())
        print(f"\nWith {threads} thread(s): geometric mean {mean:.2f}, worst {by_model[worst]:.2f} ({worst}).")
