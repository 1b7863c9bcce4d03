"""Cameras at priority 1, beside long requests on every core."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Event

import numpy as np

from running import Running, running, wait_until
from soak.clients import Answer, ask, asking, connected, encode, meanwhile
from soak.figures import Figure
from soak.models import Dense, save_large

_CAMERA = Dense(128, 256, 64)
_LONG = Dense(4096, 512, 64)
_CAMERAS = 4
_SECONDS_BETWEEN_FRAMES = 0.2


def cameras_beside_long_runs(seconds: float = 60, with_tuning: bool = True) -> list[Figure]:
    """Stretches with and without the long requests alternate. During the last, a model arrives and is tuned."""

    def fill(folder: Path) -> None:
        _CAMERA.save(folder / "camera.onnx")
        _LONG.save(folder / "long.onnx")

    alone = list[Answer]()
    beside = list[Answer]()
    long = list[Answer]()
    tuning_seconds = 0.0
    with running(fill, "models.camera.priority=1") as daemon:
        daemon.wait_until_settled("camera")
        save_large(daemon.folder / "large.onnx")
        clients = 2 * int(daemon.metric("cores"))
        for is_last in (False, False, with_tuning):
            with meanwhile(_cameras(daemon, alone)):
                time.sleep(seconds / 3)
            with _long_requests(daemon, clients, long), meanwhile(_cameras(daemon, beside)):
                time.sleep(seconds / 3)
                if is_last:
                    tuning_seconds = _seconds_until_tuned(daemon)
    own, p99 = (float(np.percentile([each.seconds for each in answers], 99)) * 1000 for answers in (alone, beside))
    late = sum(answer.seconds > _SECONDS_BETWEEN_FRAMES for answer in beside)
    return [
        Figure(f"Frames of {_CAMERAS} cameras, beside long requests", len(beside), at_least=1),
        Figure("Failed replies", sum(answer.status != 200 for answer in (*alone, *beside, *long)), at_most=0),
        Figure("Frames that were answered after the next was due", late, at_most=0, needs_quiet=True),
        Figure("Their p99 alone", own, "ms"),
        Figure("Their p99 beside long requests", p99, "ms", at_most=1.5 * own + 10, needs_quiet=True),
        Figure("A long request, with its wait", float(np.median([answer.seconds for answer in long])), "s"),
        Figure("Meanwhile, a 45 MB model is compiled and tuned in", tuning_seconds, "s"),
    ]


@contextmanager
def _long_requests(daemon: Running, clients: int, answers: list[Answer]) -> Iterator[None]:
    """They have a process of their own, since copying their replies would hold the GIL that the cameras need."""
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_send_long_requests, args=(daemon.port, clients, theirs))
    process.start()
    ours.recv()
    try:
        yield
    finally:
        ours.send("stop")
        answers += ours.recv()
        process.join()


def _send_long_requests(port: int, clients: int, parent: Connection) -> None:
    answers = list[Answer]()
    requests = [encode({"x0": _LONG.example()})] * clients
    with asking(port, "long", requests, lambda _, answer: answers.append(replace(answer, output=None))):
        parent.send("started")
        parent.recv()
    parent.send(answers)


def _cameras(daemon: Running, answers: list[Answer]) -> list[partial[None]]:
    frame = encode({"x0": _CAMERA.example()})

    def camera(seed: int, done: Event) -> None:
        """Its clock wanders, so that its frames sometimes meet those of the others."""
        chance = random.Random(seed)
        due = time.monotonic() + seed * _SECONDS_BETWEEN_FRAMES / _CAMERAS
        with connected(daemon.port) as connection:
            while not done.wait(max(0, due - time.monotonic())):
                answers.append(ask(connection, "camera", frame))
                due += _SECONDS_BETWEEN_FRAMES * chance.uniform(0.95, 1.05)

    return [partial(camera, seed) for seed in range(_CAMERAS)]


def _seconds_until_tuned(daemon: Running) -> float:
    """Raises `TimeoutError` if tuning starves."""
    start = time.monotonic()
    (daemon.folder / "large.onnx").rename(daemon.models / "large.onnx")
    wait_until(lambda: "large: version 1 is tuned" in (daemon.folder / "log").read_text(), pause=0.5)
    return time.monotonic() - start
