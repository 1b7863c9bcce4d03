"""Times inferd beside the maker's runtime on work whose size changes, and checks that they agree.

Every round loads the model afresh, so no runtime sees a shape twice. Within a round the two take turns.
"""

import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from compare_runtimes import THREADS
from peers import INFERD
from sizes import decoders, encoders
from sizes.apart import Apart, Player, apart, planned
from sizes.work import Work
from timing import PAUSE_SECONDS, check_agreement, median_ratio, ratio_of

_NEW_SHAPE = "sizes/new_shape"
_MANY_SHAPES = "sizes/many_shapes"
_WORKS: dict[str, Callable[[], Work]] = {
    _NEW_SHAPE: encoders.minilm_twice,
    "sizes/minilm": encoders.minilm,
    "sizes/minilm_quantized": encoders.minilm_quantized,
    "sizes/ocr": encoders.recogniser,
    "sizes/piper": encoders.piper,
    "sizes/whisper": decoders.whisper,
    "sizes/smollm2": decoders.smollm2,
    "sizes/smollm2_int4": decoders.smollm2_int4,
    "sizes/llama_8da4w": decoders.llama_8da4w,
    "sizes/stft": encoders.stft,
}
NAMES = (*_WORKS, _MANY_SHAPES)
_IN_THE_MEAN = (encoders.MINILM, encoders.MINILM_QUANTIZED, encoders.RECOGNISER, encoders.PIPER)
_TURNS_IN_A_ROUND = 4


@dataclass
class _Figures:
    """The times and the memory of one runtime on one workload."""

    #: For each row and round, this has the mean seconds of a request, or of a token of a prompt.
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    #: This is in bytes, and is measured after the first round.
    memory: int = 0


def compare_sizes(names: Sequence[str], rounds: int, max_requests: int | None = None) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The daemon sets this too.
    if timed := [name for name in names if name in _WORKS]:
        _compare_times(timed, rounds, max_requests)
    if _MANY_SHAPES in names:
        _compare_many_shapes(max_requests)


def _compare_times(names: Sequence[str], rounds: int, max_requests: int | None) -> None:
    print("\n| Work | Threads | Peer | Peer, ms | inferd, ms | Over the peer (quartiles) |\n|---|--:|---|--:|--:|---|")
    ratios: dict[int, dict[str, float]] = {threads: {} for threads in THREADS}
    notes = []
    memory = []
    for name in names:
        work = _shortened(_WORKS[name](), max_requests)
        with planned(work) as plan:
            for threads in THREADS:
                ours, theirs = _measure(work, plan, threads, rounds)
                for row, own in ours.seconds.items():
                    peer = theirs.seconds[row]
                    ratios[threads][row] = median_ratio(own, peer)
                    _print_row(row, threads, work.peer, _ms(peer), _ms(own), ratio_of(own, peer))
                memory.append((name, threads, work.peer, *_memory_cells(theirs.memory, ours.memory)))
                notes += [f"With {threads} thread(s), {note}." for note in _notes(ours.seconds)]
    for threads, by_row in ratios.items():
        if by_row.keys() >= set(_IN_THE_MEAN):
            mean = statistics.geometric_mean(by_row[row] for row in _IN_THE_MEAN)
            notes.append(f"With {threads} thread(s), both MiniLMs, PP-OCR and Piper: geometric mean {mean:.2f}.")
    for note in notes:
        print(f"\n{note}")
    print("\n| Memory once run | Threads | Peer | Peer, MiB | inferd, MiB | Over the peer |\n|---|--:|---|--:|--:|--:|")
    for cells in memory:
        _print_row(*cells)


def _notes(seconds: Mapping[str, Sequence[float]]) -> list[str]:
    if encoders.NEW in seconds:
        extra = [new - again for new, again in zip(seconds[encoders.NEW], seconds[encoders.REPEATED], strict=True)]
        return [f"a new shape of MiniLM costs {_ms(extra)} ms more than a repeated one"]
    if decoders.PROMPT in seconds:
        prompt, decoding = (1 / statistics.median(seconds[row]) for row in (decoders.PROMPT, decoders.DECODING))
        return [f"SmolLM2-135M int4 reads {prompt:,.1f} tokens a second, and writes {decoding:,.1f}"]
    return []


def _measure(work: Work, plan: Work, threads: int, rounds: int) -> tuple[_Figures, _Figures]:
    """Gives inferd's figures, and the peer's."""
    with apart(INFERD, plan, threads) as ours, apart(work.peer, work, threads) as theirs:
        figures = {ours: _Figures(), theirs: _Figures()}
        for _ in range(rounds):
            for side, times in _round(work, ours, theirs).items():
                for row, seconds in _by_row(work, times).items():
                    figures[side].seconds[row].append(seconds)
                figures[side].memory = figures[side].memory or side.call(Player.memory)
    return figures[ours], figures[theirs]


def _round(work: Work, ours: Apart, theirs: Apart) -> dict[Apart, list[float]]:
    """Gives the seconds of each request. Raises if any answers differ."""
    times: dict[Apart, list[float]] = {ours: [], theirs: []}
    for side in times:
        side.call(Player.load)
    positions = range(len(work.requests))
    length = -(-len(positions) // _TURNS_IN_A_ROUND)
    for start in positions[::length]:
        answers = {}
        for side in times:
            time.sleep(PAUSE_SECONDS)
            seconds, answers[side] = zip(*side.call(Player.play, positions[start : start + length]), strict=True)
            times[side] += seconds
        for request, own, peer in zip(work.requests[start:], answers[ours], answers[theirs], strict=False):
            if request.exact is None:
                check_agreement([own], [peer], work.tolerance)
            else:
                check_agreement([own, peer], [request.exact] * 2, work.tolerance)
    return times


def _by_row(work: Work, times: Sequence[float]) -> dict[str, float]:
    total = defaultdict[str, float](float)
    units = Counter[str]()
    for request, seconds in zip(work.requests, times, strict=True):
        if request.row:
            total[request.row] += seconds
            units[request.row] += request.units
    return {row: total[row] / units[row] for row in total}


def _compare_many_shapes(max_requests: int | None) -> None:
    work = encoders.minilm_batches()
    many = work.requests[-(max_requests or len(work.requests)) :]
    print(f"\n| MiniLM's memory | Threads | After the largest shape, MiB | After {len(many):,} shapes, MiB | Ratio |")
    print("|---|--:|--:|--:|--:|")
    with planned(work) as plan:
        for threads in THREADS:
            # After a first request a worker drops the pages of its embedding table. The second one maps them again.
            sizes = (_memory_after(replace(plan, requests=requests), threads) for requests in ([many[-1]] * 2, many))
            _print_row(INFERD, threads, *_memory_cells(*sizes))


def _memory_after(plan: Work, threads: int) -> int:
    with apart(INFERD, plan, threads) as side:
        side.call(Player.load)
        side.call(Player.rehearse)
        return side.call(Player.memory)


def _shortened(work: Work, most: int | None) -> Work:
    """Keeps only the first requests of each row. A sequence loses its end, so what is left of it stays valid."""
    seen = Counter[str | None]()
    kept = []
    for request in work.requests:
        seen[request.row] += 1
        if most is None or request.row is None or seen[request.row] <= most:
            kept.append(request)
    return replace(work, requests=kept)


def _ms(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds) * 1e3:,.2f}"


def _memory_cells(base: int, other: int) -> list[str]:
    return [f"{base / 2**20:.0f}", f"{other / 2**20:.0f}", f"{other / base:.2f}"]


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
