"""Times inferd's compute beside other runtimes, and checks that they agree. Each has a process of its own."""

import itertools
import os
import statistics
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np

from board import description, peak_multiply_adds
from peers import INFERD, PEERS, RUNTIMES, UNTUNED, Arrays, Run, multiply_adds
from suite import Entry
from timing import in_turns, median_ratio, ratio_of, seconds_per_call

THREADS = (1, 2)
_HEAD = """\
| Model | Threads | Peers, ms | inferd, ms | Over the fastest peer (quartiles) | Untuned over tuned | Share of peak |
|---|--:|---|--:|---|--:|--:|"""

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


class _Row(NamedTuple):
    """One model on so many threads. Each runtime has one time for each round."""

    entry: Entry
    threads: int
    multiply_adds: int
    tuned: list[float]
    untuned: list[float]
    peers: dict[str, list[float]]

    @property
    def fastest_peer(self) -> list[float]:
        return min(self.peers.values(), key=statistics.median)

    @property
    def ratio(self) -> float:
        return median_ratio(self.tuned, self.fastest_peer)

    @property
    def untuned_ratio(self) -> float:
        return median_ratio(self.untuned, self.tuned)

    def __str__(self) -> str:
        seconds = statistics.median(self.tuned)
        cells = (
            self.entry.name,
            str(self.threads),
            ", ".join(f"{name} {statistics.median(times) * 1e3:.3g}" for name, times in self.peers.items()),
            f"{seconds * 1e3:.3g}",
            ratio_of(self.tuned, self.fastest_peer),
            f"{self.untuned_ratio:.2f}",
            f"{self.multiply_adds / seconds / peak_multiply_adds(self.threads):.0%}",
        )
        return f"| {' | '.join(cells)} |"


def _measure(entry: Entry, threads: int, rounds: int) -> _Row | None:
    """Gives None if the model is too small to count."""
    files = entry.files()
    with ExitStack() as stack:

        def start(runtime: str, path: Path) -> _Apart:
            process = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            return _Apart(process, (runtime, path, threads), entry.inputs)

        peers = {}
        for name, path in ((peer, file) for file in files for peer in PEERS[file.suffix]):
            try:
                peers[name] = start(name, path)
            except RuntimeError as error:
                print(f"{name} cannot run {entry.name}: {error!s:.100}", file=sys.stderr)
        if not peers:
            return None
        if threads == 1 and max(min(peer.seconds(5) for _ in range(3)) for peer in peers.values()) < entry.min_seconds:
            return None
        ours = {name: start(name, files[0]) for name in (INFERD, UNTUNED)}
        for own, peer in itertools.product(ours.values(), peers.values()):
            entry.check(own.answer, peer.answer)
        times = in_turns({name: runtime.seconds for name, runtime in (peers | ours).items()}, rounds)
    work = multiply_adds(files[0], entry.inputs)
    return _Row(entry, threads, work, times.pop(INFERD), times.pop(UNTUNED), times)


def compare_runtimes(entries: Iterable[Entry], rounds: int, threads: tuple[int, ...]) -> None:
    """Shows each row as it comes, and at the end prints one block of Markdown."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The daemon sets this too.
    rows = []
    for entry in entries:
        for count in threads:
            if (row := _measure(entry, count, rounds)) is None:
                break
            rows.append(row)
            print(row, file=sys.stderr)
    print("### inferd beside other runtimes", "", *description(threads), "", _HEAD, *rows, "", sep="\n")
    for count in threads:
        if own := [row for row in rows if row.threads == count]:
            print(f"- With {count} thread(s): {_summary(own)}.")


def _summary(rows: Sequence[_Row]) -> str:
    worst = max(rows, key=lambda row: row.ratio)
    least_ready = max(rows, key=lambda row: row.untuned_ratio)
    parts = [f"geometric mean {statistics.geometric_mean(row.ratio for row in rows):.2f}"]
    if recent := [row.ratio for row in rows if row.entry.is_recent]:
        parts.append(f"of today's networks {statistics.geometric_mean(recent):.2f}")
    parts.append(f"worst {worst.ratio:.2f} ({worst.entry.name})")
    parts.append(f"untuned at worst {least_ready.untuned_ratio:.2f} ({least_ready.entry.name})")
    return "; ".join(parts)
