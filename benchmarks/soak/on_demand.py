"""More models than the memory budget has room for."""

import os
import random
import statistics
import time
from collections import Counter
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np

from running import Running, running
from soak.clients import ask, connected, meanwhile
from soak.figures import Figure
from soak.models import LARGE_SHAPE, Floats, large_answer, save_large

_MODEL_BYTES = 45_000_000
_CLIENTS = 4


def three_times_the_budget(count: int = 12, seconds: float = 60, tune: bool = True) -> list[Figure]:
    """Clients ask models at random. Then one client times each model, first out of memory and then in it."""
    names = [f"m{seed}" for seed in range(count)]
    x = np.random.default_rng(0).normal(size=LARGE_SHAPE).astype(np.float32)
    right = {name: large_answer(x, seed).ravel() for seed, name in enumerate(names)}
    budget = count * _MODEL_BYTES // 3
    counts = Counter[str]()
    counted = []

    def fill(folder: Path) -> None:
        for seed, name in enumerate(names):
            save_large(folder / f"{name}.onnx", seed)

    def client(seed: int, done: Event) -> None:
        chance = random.Random(seed)
        with connected(daemon.port) as connection:
            while not done.is_set():
                name = chance.choice(names)
                output = ask(connection, name, x).output
                counts["replies"] += 1
                counts["failed"] += output is None
                counts["wrong"] += output is not None and not np.allclose(output, right[name], atol=2e-3)

    settings = ("defaults.load=on_demand", f"repository.memory_budget={budget}", f"drivers.xnnpack.tune={tune}".lower())
    with running(fill, *settings) as daemon:
        ready = daemon.metric("model_ready")
        in_memory_at_first = daemon.metric("model_in_memory")
        with meanwhile([partial(client, seed) for seed in range(_CLIENTS)]):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                counted.append(daemon.metric("model_resident_bytes", use="weights"))
                time.sleep(0.2)
        for name in names:
            daemon.wait_until_settled(name)
        cached = _cold_penalties(daemon, names, x, from_disk=False)
        from_disk = _cold_penalties(daemon, names, x, from_disk=True)
    return [
        Figure(f"Models of 45 MB that are ready, with a budget of {budget / 1e6:.0f} MB", ready, at_least=count),
        Figure("Those in memory before any request", in_memory_at_first, at_most=0),
        Figure(f"Replies to {_CLIENTS} clients that ask at random", counts["replies"], at_least=1),
        Figure("Failed or wrong replies", counts["failed"] + counts["wrong"], at_most=0),
        Figure("Most weights in memory", max(counted) / 1e6, "MB", at_most=budget / 1e6, at_least=45),
        Figure("A cold request takes longer than a warm one: median", statistics.median(cached), "ms"),
        Figure("The same, at the most", max(cached), "ms", at_most=150, needs_quiet=True),
        Figure("The same with its plan read from the disk: median", statistics.median(from_disk), "ms"),
    ]


def _cold_penalties(daemon: Running, names: list[str], x: Floats, from_disk: bool) -> list[float]:
    penalties = []
    os.sync()
    with connected(daemon.port) as connection:
        for name in names * 2:
            if daemon.metric("model_in_memory", model=name):
                continue
            for path in (daemon.folder / "cache").glob("*.plan") if from_disk else ():
                with path.open("rb") as file:  # The pages that a worker has mapped stay.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            cold, *warm = (ask(connection, name, x) for _ in range(4))
            assert {answer.status for answer in (cold, *warm)} == {200}
            penalties.append((cold.seconds - statistics.median(answer.seconds for answer in warm)) * 1000)
    return penalties
