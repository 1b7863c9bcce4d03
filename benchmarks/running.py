"""A real daemon on loopback, and what the kernel knows of its processes."""

import json
import mmap
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

_PRESENT_AND_OF_A_FILE = 1 << 63 | 1 << 61


def wait_until(condition: Callable[[], object], seconds: float = 300, pause: float = 0.02) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the daemon never got there")
        time.sleep(pause)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Running:
    """A daemon that has been started. It is observed through its routes and through /proc."""

    pid: int
    port: int
    models: Path
    #: This holds the models, the cache and the log.
    folder: Path

    def get(self, path: str) -> Any:
        with urlopen(f"http://127.0.0.1:{self.port}{path}") as reply:
            return json.load(reply)

    def answers(self, path: str) -> bool:
        with suppress(OSError):
            return bool(self.get(path))
        return False

    def wait_until_settled(self, model: str) -> None:
        """Waits until the model is tuned and the devices are tried, since that work takes memory and time."""

        def is_settled() -> bool:
            plan = self.get(f"/v2/models/{model}/plan")
            is_pending = plan["tuning"] == "due" or (plan["device"] and plan["device"]["cause"] == "pending")
            return not (is_pending or self.processes("compiler"))

        wait_until(is_settled)

    def wait_until_tuned(self, model: str) -> None:
        """For a model that only gets text or sound, which no device is tried for."""
        wait_until(lambda: self.get(f"/v2/models/{model}/plan")["tuning"] != "due" and not self.processes("compiler"))

    def metric(self, name: str, **labels: str) -> float:
        """Gives the sum of the samples that have these labels."""
        with urlopen(f"http://127.0.0.1:{self.port}/metrics") as reply:
            samples = [s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples]
        return sum(s.value for s in samples if s.name == f"inferd_{name}" and labels.items() <= s.labels.items())

    def processes(self, role: str = "") -> list[int]:
        """Gives the ids of the processes that have this role, or with no role of all processes."""
        found = [self.pid]
        for process in found:
            found += map(
                int, " ".join(_read(path) for path in Path(f"/proc/{process}/task").glob("*/children")).split()
            )
        return [pid for pid in found if not role or _read(Path(f"/proc/{pid}/comm")).strip() == f"inferd-{role}"]

    def total(self, file: str, field: str) -> int:
        """Sums one field of a file in /proc over all processes."""
        texts = (_read(Path(f"/proc/{pid}/{file}")) for pid in self.processes())
        return sum(int(number) for text in texts for number in re.findall(rf"(?m)^{field}:\s*(\d+)", text))

    def pss(self) -> float:
        """Gives the proportional set size of all processes, in MB."""
        return self.total("smaps_rollup", "Pss") * 1024 / 1e6

    def pss_alone(self) -> float:
        """Gives the PSS in MB that the daemon would have if no other program shared its libraries."""
        file_pages = {page for pid in self.processes() for page in _resident_file_pages(pid)}
        return (self.total("smaps_rollup", "Pss_Anon") * 1024 + len(file_pages) * mmap.PAGESIZE) / 1e6

    def descriptors(self) -> list[str]:
        """Gives what each open file descriptor refers to."""
        targets = []
        for link in (link for pid in self.processes() for link in Path(f"/proc/{pid}/fd").glob("*")):
            with suppress(OSError):
                targets.append(str(link.readlink()))
        return targets

    def cpu_seconds(self) -> float:
        files = (file for pid in self.processes() for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(_read(file).partition(" ")[0] or 0) for file in files) / 1e9


def _resident_file_pages(pid: int) -> Iterator[tuple[str, int]]:
    """Gives each as the inode of its file and its page number in that file."""
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, _, offset, _, inode, *_ = line.split()
            first, end, first_in_file = (int(text, 16) // mmap.PAGESIZE for text in (*span.split("-"), offset))
            if inode != "0":
                entries = np.frombuffer(os.pread(pagemap.fileno(), (end - first) * 8, first * 8), np.uint64)
                pages = np.flatnonzero(entries & _PRESENT_AND_OF_A_FILE == _PRESENT_AND_OF_A_FILE) + first_in_file
                yield from ((inode, page) for page in pages.tolist())


def _read(path: Path) -> str:
    """Gives no text for a process that has just ended."""
    with suppress(OSError):
        return path.read_text()
    return ""


@contextmanager
def running(
    fill: Callable[[Path], object], *settings: str, python: Path | None = None, prefix: Sequence[str] = ()
) -> Iterator[Running]:
    """Runs a daemon whose first models `fill` puts into its directory.

    With `python`, it is the inferd that is installed for that interpreter, whatever PYTHONPATH says.
    """
    environment = os.environ | ({"PYTHONPATH": ""} if python else {})
    port = free_port()
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w") as log:
        (models := Path(name, "models")).mkdir()
        fill(models)
        flags = [f"--listen=127.0.0.1:{port}", f"--cache-dir={name}/cache", *(f"--set={each}" for each in settings)]
        command = [*prefix, python or sys.executable, "-m", "inferd", "serve", models, *flags]
        with subprocess.Popen(command, stderr=log, env=environment) as process:
            daemon = Running(process.pid, port, models, Path(name))
            try:
                wait_until(lambda: process.poll() is not None or daemon.answers("/v2/health/ready"))
                yield daemon
            except BaseException:
                sys.stderr.write(Path(name, "log").read_text()[-4000:])
                raise
            finally:
                process.terminate()
