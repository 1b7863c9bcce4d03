"""What the daemon costs at rest, and what workers and models add."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from inferd.high_water import PERIOD_SECONDS
from running import Running, running, wait_until
from soak.clients import asking
from soak.figures import Figure
from soak.models import LARGE_SHAPE, TINY, Floats, save_large

_WORKERS = 4


def idle_and_steady(seconds: float = 130) -> list[Figure]:
    """Long enough for two periodic rescans."""

    def written(daemon: Running) -> tuple[int, set[object]]:
        files = (path for path in daemon.folder.rglob("*") if path.is_file())
        return daemon.total("io", "write_bytes"), {(path, path.stat().st_mtime_ns) for path in files}

    def writes_since(daemon: Running, before: tuple[int, set[object]]) -> int:
        size, files = written(daemon)
        return size - before[0] + len(files ^ before[1])

    with running(lambda folder: TINY.save(folder / "tiny.onnx")) as daemon:
        daemon.wait_until_settled("tiny")
        wait_until(lambda: len(daemon.processes()) == 3)
        time.sleep(1)
        os.sync()  # a write to a page that is dirty already would not be counted
        disk = written(daemon)
        cpu = daemon.cpu_seconds()
        start = time.monotonic()
        connections = set[str]()
        while time.monotonic() < start + seconds:
            connections |= _internet_sockets(daemon)
            time.sleep(0.1)
        share = (daemon.cpu_seconds() - cpu) / (time.monotonic() - start) * 100
        idle_writes = writes_since(daemon, disk)
        with asking(daemon.port, "tiny", [TINY.example()] * 4, lambda *_: None):
            time.sleep(seconds / 4)
        return [
            Figure("Idle: share of one core", share, "%", at_most=0.5, needs_quiet=True),
            Figure("Idle: network sockets besides the listening one", len(connections) - 1, at_most=0, at_least=0),
            Figure("Idle: bytes written to disk, and files changed", idle_writes, at_most=0),
            Figure("Requests served steadily", daemon.metric("requests_total", status="200"), at_least=1),
            Figure("Meanwhile: bytes written to disk, and files changed", writes_since(daemon, disk), at_most=0),
        ]


def _internet_sockets(daemon: Running) -> set[str]:
    tables = [Path(f"/proc/net/{name}") for name in ("tcp", "tcp6", "udp", "udp6", "raw", "raw6")]
    rows = [row.split() for table in tables if table.exists() for row in table.read_text().splitlines()[1:]]
    return {f"socket:[{row[9]}]" for row in rows}.intersection(daemon.descriptors())


def memory() -> list[Figure]:
    # Tiny requests spread to further workers only if they are urgent. Others gather into messages for one.
    settings = (f"scheduler.workers={_WORKERS}", "models.tiny.priority=1")
    with running(lambda folder: TINY.save(folder / "tiny.onnx"), *settings) as daemon:
        daemon.wait_until_settled("tiny")
        wait_until(lambda: len(daemon.processes()) == 3)
        idle = daemon.pss_alone()
        _spread(daemon, "tiny", TINY.example(), lambda: len(daemon.processes("worker")) >= _WORKERS)
        with_workers = daemon.pss_alone()
        workers = len(daemon.processes("worker"))

        save_large(daemon.models / "large.onnx")
        wait_until(lambda: daemon.answers("/v2/models/large/ready"))
        daemon.wait_until_settled("large")
        _spread(daemon, "large", np.ones(LARGE_SHAPE, np.float32), lambda: _holders(daemon) >= _WORKERS)
        more_workers = len(daemon.processes("worker")) - workers
        each_worker = (with_workers - idle) / (workers - 1)
        added = daemon.pss_alone() - with_workers - more_workers * each_worker
        holders = _holders(daemon)
        reported = {name: size / 1e6 for name, size in daemon.get("/v2/models/large/plan")["memory"].items()}
    allowed = 1.3 * reported["packed_weights"] + holders * reported["activations"]
    return [
        Figure("All processes, idle with a tiny model", idle, "MB", at_most=90, needs_quiet=True),
        Figure(f"Each extra worker, with {workers}", each_worker, "MB", at_most=10, needs_quiet=True),
        Figure("Packed weights that the large model's plan reports", reported["packed_weights"], "MB", at_least=45),
        Figure("Activations that it reports, for each worker", reported["activations"], "MB"),
        Figure(f"What it adds, run by {holders} workers", added, "MB", at_most=allowed, needs_quiet=True),
    ]


def _spread(daemon: Running, model: str, x: Floats, is_spread: Callable[[], bool]) -> None:
    with asking(daemon.port, model, [x] * 4 * _WORKERS, lambda *_: None):
        wait_until(is_spread)
        time.sleep(2)
    time.sleep(2.5 * PERIOD_SECONDS)  # What the burst of bodies has left in the front goes back meanwhile.


def _holders(daemon: Running) -> int:
    large = [path.name for path in (daemon.folder / "cache").glob("*.plan") if path.stat().st_size > 2**20]
    maps = (Path(f"/proc/{pid}/maps").read_text() for pid in daemon.processes("worker"))
    return sum(any(name in text for name in large) for text in maps)
