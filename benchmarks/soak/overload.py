"""More requests than the daemon can answer."""

import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from running import running
from soak.clients import Answer, asking, flood
from soak.figures import Figure
from soak.models import Dense

_BULK = Dense(128, 256, 256)
_URGENT = Dense(16, 256, 64)
_MAX_QUEUE = 32


def ten_times_capacity(seconds: float = 60) -> list[Figure]:
    def fill(folder: Path) -> None:
        _BULK.save(folder / "bulk.onnx")
        _URGENT.save(folder / "urgent.onnx")

    def compute_so_far() -> np.typing.NDArray[np.float64]:
        parts = (f"compute_duration_seconds_{part}" for part in ("sum", "count"))
        return np.array([daemon.metric(part, model="bulk") for part in parts])

    alone = list[Answer]()
    saturated = list[Answer]()
    urgent = list[Answer]()
    settings = ("models.urgent.priority=1", f"defaults.max_queue={_MAX_QUEUE}")
    with running(fill, *settings) as daemon, ProcessPoolExecutor(1, get_context("spawn")) as other_process:
        port = daemon.port
        cores = int(daemon.metric("cores"))
        stretch = max(seconds / 10, 1)
        with asking(port, "urgent", [_URGENT.example()], lambda _, answer: alone.append(answer), pause=0.05):
            time.sleep(stretch)
        with asking(port, "bulk", [_BULK.example()] * 2 * cores, lambda _, answer: saturated.append(answer)):
            time.sleep(stretch + 1)
        capacity = 2 * cores / statistics.median(answer.seconds for answer in saturated)

        flooding = other_process.submit(flood, port, "bulk", _BULK.example(), 10 * capacity, seconds)
        while not (daemon.metric("requests_dropped_total") or flooding.done()):
            time.sleep(0.1)
        before = compute_so_far()
        memory = list[float]()
        waiting = []
        with asking(port, "urgent", [_URGENT.example()], lambda _, answer: urgent.append(answer), pause=0.05):
            while not (memory and flooding.done()):
                waiting.append(daemon.metric("queue_length", model="bulk"))
                time.sleep(stretch)
                memory.append(daemon.pss())
        statuses = flooding.result()
        spent, runs = compute_so_far() - before

    own = statistics.median(answer.seconds for answer in alone) * 1000
    inference = spent / runs * 1000
    p99 = float(np.percentile([answer.seconds for answer in urgent], 99)) * 1000
    return [
        Figure("Capacity for the bulk model", capacity, "a second"),
        Figure("Bulk requests answered", statuses.pop(200, 0), at_least=1),
        Figure("Bulk requests refused with 503", statuses.pop(503, 0), at_least=1),
        Figure("Other failures", statuses.total() + sum(answer.status != 200 for answer in urgent), at_most=0),
        Figure("Longest queue seen", max(waiting), at_most=_MAX_QUEUE),
        Figure("Most PSS, over that after the first tenth", max(memory) / memory[0], at_most=1.1, needs_quiet=True),
        Figure("The urgent model's own time", own, "ms"),
        Figure("One bulk inference", inference, "ms"),
        Figure("The urgent model's p99", p99, "ms", at_most=(own + inference) * 1.2, needs_quiet=True),
    ]


def dropped_frames(seconds: float = 20) -> list[Figure]:
    """Frames of 4 MB come far faster than they can be served, and the newest wins."""
    model = Dense(4096, 256, 16)
    bound = 32
    memory = list[float]()
    settings = ("defaults.queue=newest", f"server.max_held_size={bound}MB", "scheduler.workers=1")
    with (
        running(lambda folder: model.save(folder / "camera.onnx"), *settings) as daemon,
        ProcessPoolExecutor(1, get_context("spawn")) as other_process,
    ):
        daemon.wait_until_settled("camera")
        before = daemon.pss()
        flooding = other_process.submit(flood, daemon.port, "camera", model.example(), 50, seconds)
        while not flooding.done():
            memory.append(daemon.pss())
            time.sleep(0.1)
        statuses = flooding.result()
    return [
        Figure("Frames answered", statuses.pop(200, 0), at_least=1),
        Figure("Frames dropped with 503", statuses.pop(503, 0), at_least=1),
        Figure("Other failures", statuses.total(), at_most=0),
        Figure(f"Most PSS gained, with {bound} MB to hold", max(memory) - before, "MB", 2 * bound, needs_quiet=True),
    ]
