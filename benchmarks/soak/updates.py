"""Scenarios in which models come and go."""

import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from running import Running, running, wait_until
from soak.clients import Answer, ask, asking, connected, encode
from soak.figures import Figure
from soak.models import TINY, Dense, Floats, save_large


def swaps_and_kills(swaps: int = 1000, kills: int = 200) -> list[Figure]:
    """Every other swap is a new version's folder, and the rest overwrite the live files.

    Each has a graph, a file of weights and labels of its own, which arrive in any order. Two of the clients ask for a
    tensor, and two for the best class with its label.
    """

    @lru_cache(8)
    def model_of(swap: int) -> Dense:
        return Dense(1, 256, 4, swap)

    inputs = [model_of(0).example(seed) for seed in range(4)]
    best_class = [{"name": model_of(0).output_name, "parameters": {"classification": 1, "binary_data": False}}]
    requests = [encode({"x0": x}, best_class if client % 2 else ()) for client, x in enumerate(inputs)]
    chance = random.Random(0)
    counts = Counter[str]()
    newest_seen = [0] * len(inputs)

    @lru_cache(32)
    def right(swap: int, client: int) -> Floats:
        return model_of(swap).answer(inputs[client]).ravel()

    def is_from(swap: int, client: int, answer: Answer) -> bool:
        wanted = right(swap, client)
        if not client % 2:
            return answer.output is not None and np.allclose(answer.output, wanted, atol=1e-4)
        score, index, label = answer.head["outputs"][0]["data"][0].split(":")
        is_best = np.allclose([wanted[int(index)], wanted.max()], float(score), atol=1e-4)
        return is_best and label == model_of(swap).label(int(index))

    def check(client: int, answer: Answer) -> None:
        """A reply must come from the files of the version that it names, and never from older ones than before."""
        counts["replies"] += 1
        if answer.status != 200:
            counts["failed"] += 1
            return
        possible = range(max(2 * answer.version - 2, newest_seen[client]), min(2 * answer.version, swaps + 1))
        matches = [swap for swap in possible if is_from(swap, client, answer)]
        counts["wrong"] += not matches
        newest_seen[client] = max(matches, default=newest_seen[client])

    def copy(swap: int, models: Path) -> None:
        folder = models / f"m/{swap // 2 + 1}"
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in chance.sample(sorted(model_of(swap).files().items()), 3):
            (folder / name).write_bytes(content)
            # Some pauses are longer than the time for which the daemon lets files settle.
            time.sleep(0.4 if chance.random() < 0.1 else 0)

    with running(partial(copy, 0)) as daemon:
        with asking(daemon.port, "m", requests, check, pause=0.002):
            for swap in range(1, swaps + 1):
                version = swap // 2 + 1
                copy(swap, daemon.models)
                if chance.random() < 0.5:
                    shutil.rmtree(daemon.models / f"m/{version - 1}", ignore_errors=True)
                if swap * kills // swaps > (swap - 1) * kills // swaps:
                    time.sleep(chance.random())  # to land in any stage of the swap
                    _kill_a_worker(daemon, chance)
                wait_until(lambda swap=swap: min(newest_seen) == swap)  # type: ignore[misc]
        deaths = daemon.metric("worker_deaths_total")
        retries = daemon.metric("retries_total")
    return [
        Figure(f"Replies during {swaps} swaps, with four clients", counts["replies"]),
        Figure("Workers killed", deaths, at_least=kills),
        Figure("Requests that were run again", retries),
        Figure("Failed replies", counts["failed"], at_most=0),
        Figure("Wrong replies", counts["wrong"], at_most=0),
    ]


def _kill_a_worker(daemon: Running, chance: random.Random) -> None:
    before = daemon.metric("worker_deaths_total")
    while daemon.metric("worker_deaths_total") == before:  # the chosen one may have retired first
        with suppress(IndexError, ProcessLookupError):
            os.kill(victim := chance.choice(daemon.processes("worker")), signal.SIGKILL)
            wait_until(lambda: victim not in daemon.processes("worker"))
        time.sleep(0.2)


def loading_beside_traffic(loads: int = 5) -> list[Figure]:
    """Stretches with and without a load alternate. A load lasts from the file's rename until the model is ready."""
    figures = []
    for kind, other in (("tiny", TINY), ("two-thread", Dense(64, 512, 16))):
        answers = list[Answer]()
        stretches = []
        with (
            running(lambda folder: other.save(folder / "other.onnx"), "repository.removal_delay=0") as daemon,  # noqa: B023
            asking(daemon.port, "other", [other.example()], lambda _, answer: answers.append(answer), pause=0.002),  # noqa: B023
        ):
            for seed in range(loads):
                save_large(daemon.folder / "large.onnx", seed)
                os.sync()
                time.sleep(0.5)
                quiet_from = time.monotonic()
                time.sleep(min(loads, 4))
                loading_from = time.monotonic()
                (daemon.folder / "large.onnx").rename(daemon.models / "large.onnx")
                wait_until(lambda: (daemon.folder / "log").read_text().count("large: version 1 is ready") > seed)  # noqa: B023
                stretches.append((quiet_from, loading_from, time.monotonic()))
                (daemon.models / "large.onnx").unlink()
        quiet, loading = (
            np.percentile([a.seconds for a in answers if any(s[i] < a.started < s[i + 1] for s in stretches)], 99)
            for i in (0, 1)
        )
        figures += [
            Figure(f"p99 of a {kind} model alone", float(quiet) * 1000, "ms"),
            Figure("The same while 45 MB load, as a ratio", float(loading / quiet), at_most=2, needs_quiet=True),
            Figure("Failed replies", sum(answer.status != 200 for answer in answers), at_most=0),
        ]
    return figures


def load_and_unload(cycles: int = 200) -> list[Figure]:
    """Each cycle brings a new version with 4 MB of new weights, and asks it once. The first cycle is not counted."""

    def cycle(daemon: Running, version: int) -> bool:
        model = Dense(8, 512, 4, version)
        model.save(daemon.models / f"m/{version}/model.onnx")
        wait_until(lambda: daemon.answers("/v2/models/m/ready"))
        with connected(daemon.port) as connection:
            output = ask(connection, "m", model.example()).output
        shutil.rmtree(daemon.models / "m")
        wait_until(lambda: not daemon.metric("model_ready", model="m"))
        return output is not None and np.allclose(output, model.answer(model.example()).ravel(), atol=1e-4)

    def at_rest(daemon: Running) -> tuple[float, int, int]:
        wait_until(lambda: len(daemon.processes()) == 3 and not daemon.metric("requests_total", model="m"))
        time.sleep(0.5)
        return daemon.pss(), len(daemon.descriptors()), daemon.total("status", "Threads")

    settings = ("repository.removal_delay=0", "scheduler.worker_idle_timeout=1", "cache.max_size=64MiB")
    with running(lambda folder: TINY.save(folder / "tiny.onnx"), *settings) as daemon:
        wrong = int(not cycle(daemon, 1))
        memory, descriptors, threads = at_rest(daemon)
        wrong += sum(not cycle(daemon, version) for version in range(2, cycles + 2))
        after = at_rest(daemon)
        cached = sum(file.stat().st_size for file in (daemon.folder / "cache").glob("*.plan"))
    return [
        Figure(f"PSS after {cycles} cycles, over that before", after[0] / memory, at_most=1.1, needs_quiet=True),
        Figure("Descriptors gained", after[1] - descriptors, at_most=0),
        Figure("Threads gained", after[2] - threads, at_most=0),
        Figure("Size of the cache", cached / 2**20, "MiB", at_most=64),
        Figure("Failed or wrong replies", wrong, at_most=0),
    ]
